# For the cluster in rabbitmq.yaml, whose hook names the node and its brokers as they are here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: warren
data:
  warren.yaml: |
    listen: 0.0.0.0:5672
    admin: 0.0.0.0:15680
    adminToken: ${WARREN_ADMIN_TOKEN}
    managementListen: 0.0.0.0:15671
    tls:
      listen: 0.0.0.0:5671
      cert: tls/tls.crt
      key: tls/tls.key
      https: [admin, managementListen]
    nodes:
      # Each broker by its own name, not the cluster's Service, so that Warren sees which one fails.
      - name: main
        url:
          - amqp://${RABBITMQ_USERNAME}@rabbitmq-server-0.rabbitmq-nodes
          - amqp://${RABBITMQ_USERNAME}@rabbitmq-server-1.rabbitmq-nodes
          - amqp://${RABBITMQ_USERNAME}@rabbitmq-server-2.rabbitmq-nodes
        passwordFile: rabbitmq/password
        # With sidecars, so that a broker's drain reaches them:
        # sidecars: amqp://sidecar:${SIDECAR_PASSWORD}@rabbitmq/sidecars
    limits:
      processBytes: 256M
    shutdownTimeout: 20s
