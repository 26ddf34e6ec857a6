# A Citus coordinator and two worker nodes on one machine. See docs/how-to/containers.md.
#
# With compose.yaml, the coordinator replaces the service `postgres`:
#   docker compose -f compose/compose.yaml -f compose/citus.yaml up -d
# Alone, the file starts only the database. A processor connects to each worker node by its name,
# so a processor on the host needs this line in /etc/hosts:
#   127.0.0.1 citus-worker-1 citus-worker-2
name: orderlane

x-node: &node
  image: citusdata/citus:14.2.0
  restart: unless-stopped
  command:
    - postgres
    - --shared_buffers=512MB
    - --max_wal_size=4GB
    - --max_connections=300
    - --wal_level=logical # A rebalance moves a shard by logical replication.
    - --citus.enable_statistics_collection=off
  shm_size: 256mb
  stop_grace_period: 60s

x-environment: &environment
  POSTGRES_USER: orderlane
  POSTGRES_DB: orderlane
  POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}
  PGPASSWORD: *password # For the connections between nodes.

x-timing: &timing
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

x-worker: &worker
  <<: *node
  healthcheck:
    <<: *timing
    # Over TCP, which the image's first, temporary server does not listen on.
    test: [CMD, pg_isready, --host=127.0.0.1, --username=orderlane]

services:
  postgres:
    <<: *node
    environment: *environment
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["citus-coordinator:/var/lib/postgresql"]
    configs:
      - source: citus-nodes
        # The image's own script 001 creates the extension.
        target: /docker-entrypoint-initdb.d/002-add-nodes.sql
    depends_on:
      citus-worker-1:
        condition: service_healthy
      citus-worker-2:
        condition: service_healthy
    healthcheck:
      <<: *timing
      # Fails without a worker node, because `init` would then create undistributed tables.
      test:
        - CMD
        - psql
        - --host=127.0.0.1
        - --username=orderlane
        - --command=SELECT 1 / count(*) FROM pg_dist_node WHERE groupid <> 0

  # Each worker node has its own port, so that its address is the same on the host.
  citus-worker-1:
    <<: *worker
    environment:
      <<: *environment
      PGPORT: "5433"
    ports: ["127.0.0.1:5433:5433"]
    volumes: ["citus-worker-1:/var/lib/postgresql"]

  citus-worker-2:
    <<: *worker
    environment:
      <<: *environment
      PGPORT: "5434"
    ports: ["127.0.0.1:5434:5434"]
    volumes: ["citus-worker-2:/var/lib/postgresql"]

configs:
  citus-nodes:
    content: |
      SELECT citus_set_coordinator_host('postgres', 5432);
      BEGIN;
      SELECT citus_add_node('citus-worker-1', 5433);
      SELECT citus_add_node('citus-worker-2', 5434);
      COMMIT;

volumes:
  citus-coordinator:
  citus-worker-1:
  citus-worker-2:
