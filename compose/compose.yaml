# Orderlane on one machine. See docs/how-to/containers.md.
name: orderlane

x-base-environment: &base-environment
  ORDERLANE_KAFKA: kafka:19092
  ORDERLANE_REPLICAS: "1" # There is one broker, and it is not on loopback.
  ORDERLANE_LOG_FORMAT: ${ORDERLANE_LOG_FORMAT:-json}

x-orderlane: &orderlane
  build:
    context: ..
    dockerfile: compose/Dockerfile
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # One outbox for all services, so that any client sends a removed container's unsent decisions.
  volumes: ["outbox:/home/orderlane/.local/share/orderlane"]
  environment: &environment
    <<: *base-environment
    ORDERLANE_DATABASE: postgresql://orderlane@postgres:5432/orderlane
    # Separate from the URL, where some characters would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}

x-service: &service
  <<: *orderlane
  restart: unless-stopped
  depends_on:
    init:
      condition: service_completed_successfully

x-timing: &timing
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

# The image has no curl. A status of 503 raises.
x-healthz: &healthz
  <<: *timing
  test:
    - CMD
    - python
    - -c
    - &probe >-
      import sys, urllib.request as request;
      request.build_opener(request.ProxyHandler({})).open(sys.argv[1], timeout=4)
    - http://127.0.0.1:9464/healthz

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # With no replica, a record that is acknowledged before its fsync is lost in a power failure.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: "1"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: "1"
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 60s
    healthcheck:
      <<: *timing
      # Kafka's own tools would start a JVM for each check.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/19092"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, shared_buffers=512MB, -c, max_wal_size=4GB]
    shm_size: 256mb
    environment:
      POSTGRES_USER: orderlane
      POSTGRES_DB: orderlane
      POSTGRES_PASSWORD: *password
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    stop_grace_period: 60s
    healthcheck:
      <<: *timing
      # Over TCP, which the image's first, temporary server does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=orderlane]

  init:
    <<: *orderlane
    command: [init]
    restart: "no"
    depends_on:
      kafka:
        condition: service_healthy
      postgres:
        condition: service_healthy

  # It publishes no port, so that it can be scaled to any replica count.
  processor:
    <<: *service
    command: [process, --metrics-host=0.0.0.0, --metrics-port=9464]
    healthcheck: *healthz
    deploy:
      replicas: ${PROCESSORS:-2}

  policies:
    <<: *service
    command: [policies, --timers, --dispatch, --settle, --metrics-host=0.0.0.0, --metrics-port=9464]
    healthcheck: *healthz

  serve:
    <<: *service
    command: [serve, --host=0.0.0.0, --port=8640, --metrics-host=0.0.0.0, --metrics-port=9464]
    environment:
      <<: *environment
      ORDERLANE_API_SECRET: ${ORDERLANE_API_SECRET:?choose a secret of 32 bytes or more}
    ports: ["127.0.0.1:${API_PORT:-8640}:8640"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, *probe, "http://127.0.0.1:8640/healthz"]

  forward:
    <<: *service
    command: [forward, /etc/orderlane/sinks.toml, --metrics-host=0.0.0.0, --metrics-port=9464]
    configs:
      - source: sinks
        target: /etc/orderlane/sinks.toml
    environment:
      <<: *base-environment # It needs no database.
      # Add each webhook's `secret_env` here:
      # KITCHEN_SECRET: ${KITCHEN_SECRET:?set the webhook's secret}
    healthcheck: *healthz

  console:
    <<: *service
    command: [console, --host=0.0.0.0, --port=8642]
    environment:
      <<: *environment
      ORDERLANE_CONSOLE_TOKEN: ${ORDERLANE_CONSOLE_TOKEN:?choose a secret of 16 characters or more}
    ports: ["127.0.0.1:${CONSOLE_PORT:-8642}:8642"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, *probe, "http://127.0.0.1:8642/healthz"]

configs:
  sinks:
    file: sinks.toml

volumes:
  kafka:
  outbox:
  postgres:
