# Alerts on symptoms. Scrape the daemons, or `spool fleet --listen`, as the job "spool".
# To make the links clickable, put the address where you keep docs/ before each runbook_url.
groups:
  - name: spool
    rules:
      # Dead letters that an operator discarded count as lost, and are no news.
      - alert: SpoolRowsLost
        expr: delta((spool_lost_rows_total - spool_discarded_rows_total + spool_expired_rows_total)[1h:1m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} has lost rows.
          runbook_url: docs/runbook.md#spoolrowslost

      - alert: SpoolRowsUnread
        expr: spool_unread_rows > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} has rows that its disk cannot read.
          runbook_url: docs/runbook.md#spoolrowsunread

      - alert: SpoolRowsUnconfirmed
        expr: spool_unconfirmed_rows > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} has rows that may be missing from the table.
          runbook_url: docs/runbook.md#spoolrowsunconfirmed

      - alert: SpoolDiskFilling
        expr: spool_time_to_full_seconds < 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} is full, or will be within a day.
          runbook_url: docs/runbook.md#spooldiskfilling

      - alert: SpoolBacklogOld
        expr: time() - spool_backlog_oldest_timestamp_seconds > 1800 and spool_backlog_rows > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} is more than 30 minutes behind.
          runbook_url: docs/runbook.md#spoolbacklogold

      - alert: SpoolPaused
        expr: max without (state) (spool_state{state="paused"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} is paused until someone mends it.
          runbook_url: docs/runbook.md#spoolpaused

      # With NATS away no backlog grows, so nothing else would tell.
      - alert: SpoolCutOff
        expr: max without (state) (spool_state{state="cut_off"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} cannot reach NATS or ClickHouse.
          runbook_url: docs/runbook.md#spoolcutoff

      - alert: SpoolDeadLetters
        expr: increase(spool_dead_lettered_rows_total[1h]) > 0 and spool_dead_letter_rows > 0
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} has new dead letters.
          runbook_url: docs/runbook.md#spooldeadletters

      - alert: SpoolStreamExpiring
        expr: spool_stream_expiry_ratio >= 0.8 and spool_stream_pending_messages > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} on {{ or $labels.box $labels.instance }} has not taken messages that JetStream is about to remove.
          runbook_url: docs/runbook.md#spoolstreamexpiring

      - alert: SpoolDown
        expr: up{job="spool"} == 0 or spool_box_silent == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon on {{ or $labels.box $labels.instance }} does not answer.
          runbook_url: docs/runbook.md#spooldown
