# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a loss fires, and a discard does not
    interval: 1m
    input_series:
      - series: spool_lost_rows_total{instance="bad", pipeline="default"}
        values: 0x10 5x10
      - series: spool_discarded_rows_total{instance="bad", pipeline="default"}
        values: 0x20
      - series: spool_lost_rows_total{instance="good", pipeline="default"}
        values: 9x10 14x10
      - series: spool_expired_rows_total{instance="bad", pipeline="default"}
        values: 0x20
      - series: spool_expired_rows_total{instance="good", pipeline="default"}
        values: 4x20
      - series: spool_discarded_rows_total{instance="good", pipeline="default"}
        values: 0x10 5x10
    alert_rule_test:
      - {alertname: SpoolRowsLost, eval_time: 9m, exp_alerts: []}
      - alertname: SpoolRowsLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: critical}
            exp_annotations:
              summary: Pipeline default on bad has lost rows.
              runbook_url: docs/runbook.md#spoolrowslost

  - name: rows that stay unreadable fire, and rows that were taken back do not
    interval: 1m
    input_series:
      - series: spool_unread_rows{instance="bad", pipeline="default"}
        values: 50x20
      - series: spool_unread_rows{instance="good", pipeline="default"}
        values: 50x2 0x18
    alert_rule_test:
      - {alertname: SpoolRowsUnread, eval_time: 4m, exp_alerts: []}
      - alertname: SpoolRowsUnread
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: critical}
            exp_annotations:
              summary: Pipeline default on bad has rows that its disk cannot read.
              runbook_url: docs/runbook.md#spoolrowsunread

  - name: a disk that lasts for hours fires, and one that lasts a week does not
    interval: 1m
    input_series:
      - series: spool_time_to_full_seconds{instance="bad", pipeline="default"}
        values: 7200x30
      - series: spool_time_to_full_seconds{instance="good", pipeline="default"}
        values: 604800x30
    alert_rule_test:
      - {alertname: SpoolDiskFilling, eval_time: 10m, exp_alerts: []}
      - alertname: SpoolDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: critical}
            exp_annotations:
              summary: Pipeline default on bad is full, or will be within a day.
              runbook_url: docs/runbook.md#spooldiskfilling

  - name: an old row fires, and an empty backlog does not
    interval: 1m
    input_series:
      - series: spool_backlog_oldest_timestamp_seconds{instance="bad", pipeline="default"}
        values: 60x60
      - series: spool_backlog_rows{instance="bad", pipeline="default"}
        values: 1+100x60
      - series: spool_backlog_oldest_timestamp_seconds{instance="good", pipeline="default"}
        values: 0x60
      - series: spool_backlog_rows{instance="good", pipeline="default"}
        values: 0x60
    alert_rule_test:
      - {alertname: SpoolBacklogOld, eval_time: 30m, exp_alerts: []}
      - alertname: SpoolBacklogOld
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: warning}
            exp_annotations:
              summary: Pipeline default on bad is more than 30 minutes behind.
              runbook_url: docs/runbook.md#spoolbacklogold

  - name: a pause that lasts fires, and one that passes does not
    interval: 1m
    input_series:
      - series: spool_state{instance="bad", pipeline="default", state="paused"}
        values: 1x20
      - series: spool_state{instance="good", pipeline="default", state="paused"}
        values: 1x2 0x18
    alert_rule_test:
      - {alertname: SpoolPaused, eval_time: 3m, exp_alerts: []}
      - alertname: SpoolPaused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: critical}
            exp_annotations:
              summary: Pipeline default on bad is paused until someone mends it.
              runbook_url: docs/runbook.md#spoolpaused

  - name: a long outage fires, and a short one does not
    interval: 1m
    input_series:
      - series: spool_state{instance="bad", pipeline="default", state="cut_off"}
        values: 1x60
      - series: spool_state{instance="good", pipeline="default", state="cut_off"}
        values: 1x20 0x40
    alert_rule_test:
      - {alertname: SpoolCutOff, eval_time: 20m, exp_alerts: []}
      - alertname: SpoolCutOff
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: warning}
            exp_annotations:
              summary: Pipeline default on bad cannot reach NATS or ClickHouse.
              runbook_url: docs/runbook.md#spoolcutoff

  - name: unconfirmed rows fire until they are verified
    interval: 1m
    input_series:
      - series: spool_unconfirmed_rows{instance="bad", pipeline="default"}
        values: 0x5 40x10 0x5
    alert_rule_test:
      - {alertname: SpoolRowsUnconfirmed, eval_time: 8m, exp_alerts: []}
      - alertname: SpoolRowsUnconfirmed
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: warning}
            exp_annotations:
              summary: Pipeline default on bad has rows that may be missing from the table.
              runbook_url: docs/runbook.md#spoolrowsunconfirmed
      - {alertname: SpoolRowsUnconfirmed, eval_time: 20m, exp_alerts: []}

  - name: new dead letters fire, and old ones do not
    interval: 1m
    input_series:
      - series: spool_dead_lettered_rows_total{instance="bad", pipeline="default"}
        values: 0x10 3x10
      - series: spool_dead_letter_rows{instance="bad", pipeline="default"}
        values: 0x10 3x10
      - series: spool_dead_lettered_rows_total{instance="good", pipeline="default"}
        values: 7x20
      - series: spool_dead_letter_rows{instance="good", pipeline="default"}
        values: 7x20
    alert_rule_test:
      - {alertname: SpoolDeadLetters, eval_time: 9m, exp_alerts: []}
      - alertname: SpoolDeadLetters
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: warning}
            exp_annotations:
              summary: Pipeline default on bad has new dead letters.
              runbook_url: docs/runbook.md#spooldeadletters

  - name: a stream near its limit fires only if messages are not yet taken
    interval: 1m
    input_series:
      - series: spool_stream_expiry_ratio{instance="bad", pipeline="default"}
        values: 0.5x10 0.9x10
      - series: spool_stream_pending_messages{instance="bad", pipeline="default"}
        values: 500x20
      - series: spool_stream_expiry_ratio{instance="good", pipeline="default"}
        values: 0.9x20
      - series: spool_stream_pending_messages{instance="good", pipeline="default"}
        values: 0x20
    alert_rule_test:
      - {alertname: SpoolStreamExpiring, eval_time: 9m, exp_alerts: []}
      - alertname: SpoolStreamExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, pipeline: default, severity: critical}
            exp_annotations:
              summary: Pipeline default on bad has not taken messages that JetStream is about to remove.
              runbook_url: docs/runbook.md#spoolstreamexpiring

  - name: a daemon that is gone fires, and a restart does not
    interval: 1m
    input_series:
      - series: up{instance="bad", job="spool"}
        values: 0x20
      - series: up{instance="good", job="spool"}
        values: 1x8 0 1x10
    alert_rule_test:
      - {alertname: SpoolDown, eval_time: 3m, exp_alerts: []}
      - alertname: SpoolDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, job: spool, severity: critical}
            exp_annotations:
              summary: The daemon on bad does not answer.
              runbook_url: docs/runbook.md#spooldown

  - name: a box that has stopped reporting to the fleet fires
    interval: 1m
    input_series:
      - series: spool_box_silent{box="bad", instance="desk"}
        values: 1x20
      - series: spool_box_silent{box="good", instance="desk"}
        values: 0x8 1 0x10
    alert_rule_test:
      - alertname: SpoolDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {box: bad, instance: desk, severity: critical}
            exp_annotations:
              summary: The daemon on bad does not answer.
              runbook_url: docs/runbook.md#spooldown
