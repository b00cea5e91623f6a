nats:
  url: nats://nats:4222
  stream: TELEMETRY
clickhouse:
  url: http://clickhouse:8123
  user: spool
  password: ${CLICKHOUSE_PASSWORD}
  sink_table: telemetry
metrics:
  listen: 0.0.0.0:9464
