# An application with Warren as its sidecar, for Kubernetes 1.29 or later. Copy the init container and its volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: application
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: application }
  template:
    metadata:
      labels: { app.kubernetes.io/name: application }
    spec:
      securityContext:
        # Makes the password readable.
        fsGroup: 1000
      initContainers:
        - name: warren
          # Build it from deploy/Dockerfile, push it, and name it here.
          image: warren:0.3.0
          # So it starts before the application, and is stopped after it.
          restartPolicy: Always
          args:
            - proxy
            - --password-file=/etc/warren/password
            - amqp://sidecar@rabbitmq-server-0.rabbitmq-nodes/sidecars
            - amqp://sidecar@rabbitmq-server-1.rabbitmq-nodes/sidecars
            - amqp://sidecar@rabbitmq-server-2.rabbitmq-nodes/sidecars
          # The application starts once a broker answers. The kubelet cannot reach loopback, so this runs inside.
          startupProbe:
            exec:
              command:
                - node
                - -e
                - "fetch('http://127.0.0.1:15680/readyz').then((answer) => process.exit(answer.ok ? 0 : 1))"
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          # The limit has room for the 512M of messages that it may hold while a broker is away.
          resources:
            requests: { cpu: 50m, memory: 128Mi }
            limits: { memory: 768Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: warren, mountPath: /etc/warren, readOnly: true }
      containers:
        # Yours. It keeps its own login and vhost.
        - name: application
          image: application:1.0.0
          env:
            - { name: AMQP_HOST, value: 127.0.0.1 }
      volumes:
        - name: warren
          secret:
            secretName: warren-sidecar
            defaultMode: 288 # 0440
