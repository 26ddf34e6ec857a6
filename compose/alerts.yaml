# Prometheus alert rules. See docs/reference/monitoring.md.
groups:
  - name: orderlane
    rules:
      - alert: OrderlaneStalled
        expr: orderlane_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.ns }} is stalled."
          cure: The /healthz endpoint reports the cause. Processing resumes once the cause is fixed.
          runbook: docs/reference/monitoring.md#health

      - alert: OrderlanePartitionHalted
        expr: max by (ns, partition) (orderlane_halted) == 1
        labels: {severity: critical}
        annotations:
          summary: "Partition {{ $labels.partition }} of {{ $labels.ns }} is halted."
          cure: "`orderlane status` reports the cause and the recovery command."
          runbook: docs/how-to/runbook.md

      - alert: OrderlaneTopicMisconfigured
        expr: max by (ns, topic, setting) (orderlane_topic_misconfigured) == 1
        labels: {severity: critical}
        annotations:
          summary: "Topic {{ $labels.topic }} has an unsafe {{ $labels.setting }}."
          cure: Kafka may be deleting records. Set the value that `orderlane status` reports.
          runbook: docs/how-to/production.md#durability

      - alert: OrderlaneDurabilityWarning
        expr: max by (ns, resource, setting) (orderlane_durability_warning) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.setting }} of {{ $labels.resource }} can lose data."
          cure: "`orderlane status` reports the risk and the fix."
          runbook: docs/how-to/production.md#durability

      # Only a partition's owner exports its series, so the count is absent if there are no owners.
      - alert: OrderlanePartitionUnowned
        expr: |
          max by (ns) (orderlane_partitions) - (
            count by (ns) (max by (ns, partition) (orderlane_halted))
            or 0 * max by (ns) (orderlane_partitions)
          ) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No processor reports {{ $value }} of the partitions of {{ $labels.ns }}."
          cure: Start a processor, or widen --partitions. Check that Prometheus scrapes each one.
          runbook: docs/how-to/runbook.md#lag-grows

      # The second operand supplies the ns label for one day after the last sample.
      - alert: OrderlaneNoMetrics
        expr: |
          absent_over_time(orderlane_partitions[1d])
          or (
            max by (ns) (max_over_time(orderlane_partitions[1d]))
            unless max by (ns) (orderlane_partitions)
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No processor{{ with $labels.ns }} of {{ . }}{{ end }} reports metrics."
          cure: Start `orderlane process` with --metrics-port, and check Prometheus's targets.
          runbook: docs/reference/monitoring.md#flags

      - alert: OrderlaneLagging
        expr: max by (ns) (orderlane_lag_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Decisions in {{ $labels.ns }} wait for {{ $value | humanizeDuration }}."
          cure: Add workers, up to one for each partition. If batches are slow, check the database.
          runbook: docs/how-to/runbook.md#lag-grows

      # The record count is not used: it is always above zero for a busy transactional producer.
      - alert: OrderlaneTransactionOpen
        expr: max by (ns, partition) (orderlane_held_back_seconds) > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "An open transaction blocks partition {{ $labels.partition }} of {{ $labels.ns }}."
          cure: Commit or abort the producer's transaction, or restart that producer.
          runbook: docs/reference/monitoring.md#open-transactions

      # An outbox under load is rarely empty, so also require that no batch was committed.
      - alert: OrderlaneOutboxStuck
        expr: |
          max by (ns, partition) (
            orderlane_outbox_outcomes > 0 and changes(orderlane_outbox_outcomes[1m]) == 0
            and ignoring (partition) increase(orderlane_batch_records_count[1m]) == 0
            or orderlane_outbox_outcomes > 10000
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Partition {{ $labels.partition }} of {{ $labels.ns }} has unpublished outcomes."
          cure: Check the outcomes topic's in-sync replicas and ACLs. No outcome is lost.
          runbook: docs/how-to/runbook.md#lag-grows

      - alert: OrderlaneOperationsParked
        expr: |
          sum by (ns) (max by (ns, partition) (orderlane_pending_operations{status="parked"})) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ns }} has parked operations: {{ $value }}."
          cure: "`orderlane pending` reports the cause. Fix it, and run `orderlane resume`."
          runbook: docs/how-to/runbook.md#an-operation-is-parked

      # Dismissing the new letters resolves the alert. Aggregation hides owner changes.
      - alert: OrderlaneNewDeadLetters
        expr: |
          sum by (ns) (
            max by (ns, partition) (orderlane_dead_letters)
            - min by (ns, partition) (min_over_time(orderlane_dead_letters[30m]))
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ns }} has new dead letters: {{ $value }} in 30 minutes."
          cure: "`orderlane dead-letters` reports the reason. Fix it, then resend or dismiss."
          runbook: docs/how-to/runbook.md#there-are-dead-letters

      # `process` exports this, so the rule also works when no policies run.
      - alert: OrderlaneTimersOverdue
        expr: max by (ns) (orderlane_timer_overdue_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A timer in {{ $labels.ns }} is {{ $value | humanizeDuration }} overdue."
          cure: Run `orderlane policies --timers` for every tenant, and check its /healthz.
          runbook: docs/how-to/runbook.md#orders-do-not-advance-automatically

      - alert: OrderlaneOrdersOverdue
        expr: sum by (ns) (max by (ns, partition) (orderlane_overdue_orders)) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ns }} has overdue orders: {{ $value }}."
          cure: The console and the view overdue_orders list them. Advance or cancel each order.
          runbook: docs/reference/monitoring.md#overdue-orders

      - alert: OrderlanePoliciesBehind
        expr: max by (ns, policy) (orderlane_policy_lag_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.policy }} in {{ $labels.ns }} is {{ $value | humanizeDuration }} behind."
          cure: A policy waits for the log to be applied. Fix the processors' lag or halt.
          runbook: docs/how-to/runbook.md#lag-grows

      - alert: OrderlaneSubscriberBlocked
        expr: max by (ns, group, partition) (orderlane_subscriber_blocked_seconds) > 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.group }} in {{ $labels.ns }} is blocked on partition {{ $labels.partition }}."
          cure: Its handler keeps raising, or does not return. The subscriber's log has the error.
          runbook: docs/how-to/client.md#acting-on-outcomes

      - alert: OrderlaneApiErrors
        expr: |
          sum by (ns) (rate(orderlane_api_requests_total{status=~"5.."}[5m]))
          / sum by (ns) (rate(orderlane_api_requests_total[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the API requests in {{ $labels.ns }} fail."
          cure: The /healthz endpoint names a server that is down. Other errors are in the log.
          runbook: docs/reference/monitoring.md#health

      - alert: OrderlaneApiThrottling
        expr: |
          sum by (ns) (rate(orderlane_api_requests_total{status="429"}[5m]))
          / sum by (ns) (rate(orderlane_api_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the API requests in {{ $labels.ns }} get 429."
          cure: Check the processors' lag, which keeps requests waiting. Add workers or replicas.
          runbook: docs/how-to/runbook.md#lag-grows

      - alert: OrderlaneSinkFailing
        expr: max by (ns, sink) (orderlane_sink_failing_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} in {{ $labels.ns }} has failed for {{ $value | humanizeDuration }}."
          cure: The /healthz endpoint reports the last error. Delivery resumes once it is fixed.
          runbook: docs/how-to/sinks.md#webhooks

      - alert: OrderlaneSinkLagging
        expr: max by (ns, sink) (orderlane_sink_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} in {{ $labels.ns }} is {{ $value | humanizeDuration }} behind."
          cure: If the receiver is slow and does not fail, run more `orderlane forward` processes.
          runbook: docs/how-to/sinks.md#guarantees

      - alert: OrderlaneSinkEventsSetAside
        expr: sum by (ns, sink) (increase(orderlane_sink_events_total{result="set_aside"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} in {{ $labels.ns }} set events aside in the last hour."
          cure: "`orderlane forward FILE --list-failed` lists them. Fix the receiver, and use --resend."
          runbook: docs/how-to/sinks.md#webhooks
