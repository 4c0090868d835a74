# yaml-language-server: $schema=./warren.schema.json

# The config for compose.yaml, and a start for your own.
listen: 0.0.0.0:5672
admin: 0.0.0.0:15680
adminToken: ${WARREN_ADMIN_TOKEN}
managementListen: 0.0.0.0:15681

nodes:
  - name: a
    url: amqp://warren:${RABBITMQ_PASSWORD}@rabbit-a:5672
    management: http://rabbit-a:15672
  - name: b
    url: amqp://warren:${RABBITMQ_PASSWORD}@rabbit-b:5672
    management: http://rabbit-b:15672
  - name: c
    url: amqp://warren:${RABBITMQ_PASSWORD}@rabbit-c:5672
    management: http://rabbit-c:15672

# Gives unrelated queues different nodes. Without it, the home takes every publish that is not spread.
balance: auto

spread:
  # - { exchange: "", routingKey: "jobs.*", by: message }
