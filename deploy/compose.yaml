# One proxy and three independent nodes. In this folder:
#   printf 'RABBITMQ_PASSWORD=%s\nWARREN_ADMIN_TOKEN=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) > .env
#   docker compose up --build
name: warren

x-node: &node
  image: rabbitmq:${RABBITMQ_VERSION:-4.2.5}-management
  restart: unless-stopped
  environment:
    RABBITMQ_DEFAULT_USER: warren
    RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?set it in .env}

services:
  warren:
    build: { context: .., dockerfile: deploy/Dockerfile }
    restart: unless-stopped
    # Longer than the proxy's shutdownTimeout.
    stop_grace_period: 15s
    depends_on: [rabbit-a, rabbit-b, rabbit-c]
    environment:
      RABBITMQ_PASSWORD: ${RABBITMQ_PASSWORD:?set it in .env}
      WARREN_ADMIN_TOKEN: ${WARREN_ADMIN_TOKEN:?set it in .env}
    volumes: ["./warren.yaml:/etc/warren/warren.yaml:ro"]
    ports:
      - 127.0.0.1:5672:5672 # AMQP
      - 127.0.0.1:15680:15680 # the dashboard
      - 127.0.0.1:15681:15681 # RabbitMQ's own UI, for the whole fleet

  # RabbitMQ files its data under its host name, so that must not change.
  rabbit-a:
    <<: *node
    hostname: rabbit-a
    volumes: ["rabbit-a:/var/lib/rabbitmq"]
  rabbit-b:
    <<: *node
    hostname: rabbit-b
    volumes: ["rabbit-b:/var/lib/rabbitmq"]
  rabbit-c:
    <<: *node
    hostname: rabbit-c
    volumes: ["rabbit-c:/var/lib/rabbitmq"]

volumes:
  rabbit-a:
  rabbit-b:
  rabbit-c:
