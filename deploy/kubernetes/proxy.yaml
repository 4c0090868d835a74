apiVersion: apps/v1
kind: Deployment
metadata:
  name: warren
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: warren }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warren }
    spec:
      # Longer than preStop and the config's shutdownTimeout together.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        # Makes the key readable.
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: warren }
      containers:
        - name: warren
          # Build it from deploy/Dockerfile, push it, and name it here.
          image: warren:0.3.0
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: amqps, containerPort: 5671 }
            - { name: management, containerPort: 15671 }
            - { name: admin, containerPort: 15680 }
          env:
            # The operator makes this Secret. Its user is an administrator.
            - name: RABBITMQ_USERNAME
              valueFrom:
                secretKeyRef: { name: rabbitmq-default-user, key: username }
            - name: WARREN_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: warren-admin, key: token }
            - name: SIDECAR_PASSWORD
              valueFrom:
                secretKeyRef: { name: warren-sidecar, key: password, optional: true }
            # For `kubectl exec deploy/warren -- warren status`.
            - { name: WARREN_ADMIN, value: "https://localhost:15680" }
            - { name: WARREN_ADMIN_CA, value: /etc/warren/tls/ca.crt }
          readinessProbe:
            httpGet: { scheme: HTTPS, port: admin, path: /readyz }
            periodSeconds: 2
            timeoutSeconds: 2
          # Not /readyz: a restart would close the clients that Warren holds while RabbitMQ is away.
          livenessProbe:
            httpGet: { scheme: HTTPS, port: admin, path: /healthz }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The Service takes a moment to stop sending new clients here.
            preStop:
              exec: { command: [sleep, "5"] }
          # No CPU limit: a throttled proxy delays every client.
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # With no subPath, which would keep renewed files from arriving.
          volumeMounts:
            - { name: files, mountPath: /etc/warren, readOnly: true }
      volumes:
        - name: files
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: { name: warren }
              - secret:
                  name: warren-tls
                  items:
                    - { key: tls.crt, path: tls/tls.crt }
                    - { key: tls.key, path: tls/tls.key }
                    - { key: ca.crt, path: tls/ca.crt }
              # As a file, so that a new password needs no restart.
              - secret:
                  name: rabbitmq-default-user
                  items:
                    - { key: password, path: rabbitmq/password }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warren
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: warren }
---
# For clients, RabbitMQ's UI and autoscalers.
apiVersion: v1
kind: Service
metadata:
  name: warren
spec:
  selector: { app.kubernetes.io/name: warren }
  ports:
    - { name: amqp, port: 5672, targetPort: amqp }
    - { name: amqps, port: 5671, targetPort: amqps }
    - { name: management, port: 15671, targetPort: management }
---
# For the dashboard and Prometheus, which matter most while no proxy is ready.
apiVersion: v1
kind: Service
metadata:
  name: warren-admin
spec:
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: warren }
  ports:
    - { name: admin, port: 15680, targetPort: admin }
