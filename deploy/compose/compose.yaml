# spool with both its servers and its dashboard, on this machine's loopback only. See docs/install.md.
name: spool

x-restart: &restart
  restart: unless-stopped

services:
  # It depends on no other service, and waits for the stream and the table by itself.
  spool:
    <<: *restart
    build: {context: ../.., dockerfile: Containerfile}
    hostname: spool
    environment:
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?choose a password for ClickHouse}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:9464:9464"]
    volumes:
      - ./spool.yaml:/etc/spool/spool.yaml:ro
      - spool:/var/lib/spool

  nats:
    <<: *restart
    image: nats:2.15-alpine
    command: [--jetstream, --store_dir, /data]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data"]

  create-stream:
    image: natsio/nats-box
    restart: on-failure
    depends_on: [nats]
    environment:
      NATS_URL: nats://nats:4222
    command: [nats, stream, add, TELEMETRY, --subjects, "telemetry.>", --max-age, 30d, --defaults]

  clickhouse:
    <<: *restart
    image: clickhouse/clickhouse-server:26.7
    environment:
      CLICKHOUSE_USER: spool
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?choose a password for ClickHouse}
    ulimits: {nofile: 262144}
    ports: ["127.0.0.1:8123:8123"]
    volumes:
      - ./table.sql:/docker-entrypoint-initdb.d/table.sql:ro
      - clickhouse:/var/lib/clickhouse

  prometheus:
    <<: *restart
    image: prom/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *restart
    image: grafana/grafana
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../grafana/fleet.json:/etc/grafana/fleet.json:ro

volumes:
  spool:
  nats:
  clickhouse:
  prometheus:
