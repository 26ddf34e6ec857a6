# For `promtool test rules`. Each case lists every firing alert, so a false positive fails it too.
rule_files: [../../../compose/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: transient errors, old dead letters and an owner change fire no alert
    interval: 1m
    input_series:
      - &one_partition {series: 'orderlane_partitions{ns="a"}', values: 1x60}
      - {series: 'orderlane_stalled{ns="a"}', values: 0 0 0 0 0 1}
      - {series: 'orderlane_halted{ns="a",partition="0",instance="x"}', values: 0 0 0 stale}
      - {series: 'orderlane_halted{ns="a",partition="0",instance="y"}', values: _ _ 0 0 0 0}
      - {series: 'orderlane_dead_letters{ns="a",partition="0",instance="x"}', values: 4 4 4 stale}
      - {series: 'orderlane_dead_letters{ns="a",partition="0",instance="y"}', values: _ _ 4 4 4 4}
      - {series: 'orderlane_lag_seconds{ns="a",partition="0"}', values: 1 1 1 1 1 90}
      - {series: 'orderlane_pending_operations{ns="a",partition="0",status="waiting"}', values: 9x5}
      - {series: 'orderlane_policy_lag_seconds{ns="a",policy="timers",partition="0"}', values: 1x5}
      - {series: 'orderlane_held_back_records{ns="a",partition="0"}', values: 500x5}
      - {series: 'orderlane_held_back_seconds{ns="a",partition="0"}', values: 2 2 59 2 2 2}
      - {series: 'orderlane_timer_overdue_seconds{ns="a",partition="0"}', values: 1 1 1 1 1 90}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 2m}
      - {expr: *firing, eval_time: 5m}

  - name: stalled, halted and parked
    interval: 1m
    input_series:
      - *one_partition
      - {series: 'orderlane_stalled{ns="a"}', values: 1x5}
      - {series: 'orderlane_halted{ns="a",partition="0"}', values: 1x5}
      - {series: 'orderlane_pending_operations{ns="a",partition="0",status="parked"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="OrderlaneStalled"}', value: 1}
          - {labels: '{alertname="OrderlanePartitionHalted"}', value: 1}
          - {labels: '{alertname="OrderlaneOperationsParked"}', value: 1}

  - name: unowned partitions are detected beside a doubly owned one, and with no owners
    interval: 1m
    input_series:
      - {series: 'orderlane_partitions{ns="a"}', values: 2x5}
      - {series: 'orderlane_halted{ns="a",partition="0",instance="x"}', values: 0x5}
      - {series: 'orderlane_halted{ns="a",partition="0",instance="y"}', values: 0x5}
      - {series: 'orderlane_partitions{ns="b"}', values: 2x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlanePartitionUnowned"}', value: 2}]

  - name: no metrics were ever scraped
    interval: 1m
    promql_expr_test:
      - &no_metrics
        expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlaneNoMetrics"}', value: 1}]

  - name: the only namespace stops reporting, which fires one alert
    interval: 1m
    input_series: [{series: 'orderlane_partitions{ns="b"}', values: 1 stale}]
    promql_expr_test: [*no_metrics]

  - name: one namespace of two stops reporting
    interval: 1m
    input_series:
      - *one_partition
      - &owned {series: 'orderlane_halted{ns="a",partition="0"}', values: 0x60}
      - {series: 'orderlane_partitions{ns="b"}', values: 1 stale}
    promql_expr_test: [*no_metrics]

  - name: the processors and the policies are lagging
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_lag_seconds{ns="a",partition="0"}', values: 31x5}
      - {series: 'orderlane_policy_lag_seconds{ns="a",policy="timers",partition="0"}', values: 31x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="OrderlaneLagging"}', value: 1}
          - {labels: '{alertname="OrderlanePoliciesBehind"}', value: 1}

  - name: a subscriber's handler keeps failing on one partition
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_subscriber_blocked_seconds{ns="a",group="g",partition="0"}', values: 61x5}
      - {series: 'orderlane_subscriber_blocked_seconds{ns="a",group="g",partition="1"}', values: 2x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="OrderlaneSubscriberBlocked"}', value: 1}

  - name: a stalled or large outbox fires, and a small one with commits does not
    interval: 15s
    input_series:
      - {series: 'orderlane_partitions{ns="a"}', values: 2x20}
      - {series: 'orderlane_halted{ns="a",partition="0"}', values: 0x20}
      - {series: 'orderlane_halted{ns="a",partition="1"}', values: 0x20}
      - {series: 'orderlane_outbox_outcomes{ns="a",partition="0",instance="x"}', values: 3x20}
      - {series: 'orderlane_batch_records_count{ns="a",instance="x"}', values: 7x20}
      - {series: 'orderlane_outbox_outcomes{ns="a",partition="1",instance="y"}', values: 20000+9x20}
      - {series: 'orderlane_batch_records_count{ns="a",instance="y"}', values: 0+1x20}
      - {series: 'orderlane_outbox_outcomes{ns="a",partition="2",instance="y"}', values: 20x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlaneOutboxStuck"}', value: 2}]

  - name: the first dead letter fires for 30 minutes
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_dead_letters{ns="a",partition="0"}', values: 0 0 1x58}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlaneNewDeadLetters"}', value: 1}]
      - {expr: *firing, eval_time: 40m}

  - name: dismissing a dead letter resolves its alert, and the next letter fires again
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_dead_letters{ns="a",partition="0"}', values: 4 5 5 0 0 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlaneNewDeadLetters"}', value: 1}]

  - name: retention on a topic fires at once, and a durability warning after two minutes
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_topic_misconfigured{ns="a",topic="t",setting="retention.ms"}', values: 1x5}
      - {series: 'orderlane_durability_warning{ns="a",resource="postgresql",setting="fsync"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 0m
        exp_samples: [&misconfigured {labels: '{alertname="OrderlaneTopicMisconfigured"}', value: 1}]
      - expr: *firing
        eval_time: 2m
        exp_samples: [*misconfigured, {labels: '{alertname="OrderlaneDurabilityWarning"}', value: 1}]

  - name: a transaction stays open, and timers are overdue with no policy series
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_held_back_seconds{ns="a",partition="0"}', values: 0+60x5}
      - {series: 'orderlane_timer_overdue_seconds{ns="a",partition="0"}', values: 0+60x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="OrderlaneTransactionOpen"}', value: 1}
          - {labels: '{alertname="OrderlaneTimersOverdue"}', value: 1}

  - name: overdue orders fire after five minutes, and count once if two processes report them
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_overdue_orders{ns="a",instance="x",partition="0"}', values: 3x6 0x3}
      - {series: 'orderlane_overdue_orders{ns="a",instance="y",partition="0"}', values: 3x6 0x3}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OrderlaneOrdersOverdue"}', value: 1}]
      - {expr: *firing, eval_time: 8m}
    alert_rule_test:
      - alertname: OrderlaneOrdersOverdue
        eval_time: 5m
        exp_alerts:
          - exp_labels: {ns: a, severity: warning}
            exp_annotations:
              summary: "a has overdue orders: 3."
              cure: The console and the view overdue_orders list them. Advance or cancel each order.
              runbook: docs/reference/monitoring.md#overdue-orders

  - name: the API fails and throttles, and a sink fails, lags and sets an event aside
    interval: 1m
    input_series:
      - *one_partition
      - *owned
      - {series: 'orderlane_api_requests_total{ns="a",endpoint="x",status="200"}', values: 0+90x20}
      - {series: 'orderlane_api_requests_total{ns="a",endpoint="x",status="503"}', values: 0+10x20}
      - {series: 'orderlane_api_requests_total{ns="a",endpoint="x",status="429"}', values: 0+10x20}
      - {series: 'orderlane_sink_failing_seconds{ns="a",sink="s"}', values: 0+60x20}
      - {series: 'orderlane_sink_lag_seconds{ns="a",sink="s",partition="0"}', values: 0+60x20}
      - {series: 'orderlane_sink_events_total{ns="a",sink="s",result="delivered"}', values: 0+9x20}
      - {series: 'orderlane_sink_events_total{ns="a",sink="s",result="set_aside"}', values: 0x5 1x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OrderlaneApiErrors"}', value: 1}
          - {labels: '{alertname="OrderlaneApiThrottling"}', value: 1}
          - {labels: '{alertname="OrderlaneSinkFailing"}', value: 1}
          - {labels: '{alertname="OrderlaneSinkLagging"}', value: 1}
          - {labels: '{alertname="OrderlaneSinkEventsSetAside"}', value: 1}
