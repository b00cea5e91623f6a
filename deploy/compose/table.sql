CREATE TABLE IF NOT EXISTS default.telemetry
(
    raw String CODEC(ZSTD(1)),
    nats_stream LowCardinality(String),
    nats_subject LowCardinality(String),
    nats_sequence UInt64 CODEC(Delta, ZSTD(1)),
    nats_timestamp DateTime64(9) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(nats_timestamp, 'UTC')
ORDER BY (nats_timestamp, nats_sequence)
SETTINGS non_replicated_deduplication_window = 100000
