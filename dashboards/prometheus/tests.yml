rule_files: [recording.yml, alerts.yml]
group_eval_order: [loopwarden-slo, loopwarden-alerts]

tests:
  - name: each condition fires its own alert, and none before its time
    interval: 1m
    input_series:
      - { series: 'loopwarden_run_info{host="a",run="r",state="stalled"}', values: _ 1x30 }
      - { series: 'loopwarden_run_info{host="a",run="acknowledged",state="stalled"}', values: 1x31 }
      - { series: 'loopwarden_incident_info{host="a",run="r",kind="stall"}', values: _ 1x30 }
      - { series: 'loopwarden_breakers_open{scope="task"}', values: 0 1x30 }
      - { series: 'loopwarden_messages_undelivered{state="waiting"}', values: 0 1x30 }
      - { series: 'loopwarden_messages_undelivered{state="dead"}', values: 3x31 }
      - { series: 'loopwarden_state_disk_used_ratio{instance="a"}', values: 0.95 0.96x30 }
      - { series: 'loopwarden_cluster_up{instance="a"}', values: 1 0x30 }
      - { series: 'loopwarden_slo_budget_spent{slo="success"}', values: 0 1x30 }
      - { series: 'loopwarden_quota_used_ratio{agent="codex",window="week"}', values: 0.9 0.95x30 }
      - { series: 'up{job="loopwarden",instance="a"}', values: 1 0x30 }
      - { series: 'loopwarden_daemon_policy_valid{instance="b"}', values: 1 0x30 }
      - { series: 'loopwarden_daemon_export_failures_total{instance="b"}', values: 0+1x31 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 0m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="LoopwardenAgentStalled"}', value: 1 }
          - { labels: '{alertname="LoopwardenErrorBudgetSpent"}', value: 1 }
          - { labels: '{alertname="LoopwardenPlanNearlyUsed"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"} unless ALERTS{alertstate="firing"} offset 23m)
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="LoopwardenIncidentWaiting"}', value: 1 }
          - { labels: '{alertname="LoopwardenBreakerOpen"}', value: 1 }
          - { labels: '{alertname="LoopwardenMessagesUndelivered"}', value: 1 }
          - { labels: '{alertname="LoopwardenStateDiskFull"}', value: 1 }
          - { labels: '{alertname="LoopwardenValkeyDown"}', value: 1 }
          - { labels: '{alertname="LoopwardenDaemonDown"}', value: 1 }
          - { labels: '{alertname="LoopwardenPolicyInvalid"}', value: 1 }
          - { labels: '{alertname="LoopwardenTelemetryNotArriving"}', value: 1 }

  - name: an objective of 80% pages after five bad runs, through a silence, and until runs succeed again
    interval: 1m
    input_series:
      - { series: 'loopwarden_slo_runs_total{slo="s"}', values: 0+1x5 5x34 6+1x9 }
      - { series: 'loopwarden_slo_bad_runs_total{slo="s"}', values: 0+1x5 5x44 }
      - { series: 'loopwarden_slo_objective_ratio{slo="s"}', values: "0.8" }
      - { series: 'loopwarden_slo_min_runs{slo="s"}', values: "5" }
      - { series: 'loopwarden_slo_burn_threshold{slo="s",window="1h"}', values: "4" }
      - { series: 'loopwarden_slo_burn_threshold{slo="s",window="6h"}', values: "3" }
      - { series: 'loopwarden_slo_burn_threshold{slo="s",window="3d"}', values: "1" }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 4m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS)
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="LoopwardenErrorBudgetBurning"}', value: 1 }
          - { labels: '{alertname="LoopwardenErrorBudgetLeaking"}', value: 1 }
      - expr: count by (alertname) (ALERTS)
        eval_time: 42m
        exp_samples:
          - { labels: '{alertname="LoopwardenErrorBudgetLeaking"}', value: 1 }

  - name: twenty failures page on a host that was rebuilt after a thousand runs
    interval: 1m
    input_series:
      - { series: 'loopwarden_slo_runs_total{slo="s"}', values: 1000x10 0+1x20 }
      - { series: 'loopwarden_slo_bad_runs_total{slo="s"}', values: 50x10 0+1x20 }
      - { series: 'loopwarden_slo_objective_ratio{slo="s"}', values: "0.8" }
      - { series: 'loopwarden_slo_min_runs{slo="s"}', values: "5" }
      - { series: 'loopwarden_slo_burn_threshold{slo="s",window="1h"}', values: "4" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS)
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="LoopwardenErrorBudgetBurning"}', value: 1 }

  - name: a short run that pushed two samples weighs the same as a long one
    interval: 1m
    input_series:
      - { series: 'loopwarden_slo_runs_total{slo="s",instance="short"}', values: _x9 0 1 }
      - { series: 'loopwarden_slo_bad_runs_total{slo="s",instance="short"}', values: _x9 0 1 }
      - { series: 'loopwarden_slo_runs_total{slo="s",instance="long"}', values: 0x29 1 }
      - { series: 'loopwarden_slo_bad_runs_total{slo="s",instance="long"}', values: 0x30 }
      - { series: 'loopwarden_slo_objective_ratio{slo="s",instance="long"}', values: "0.75" }
    promql_expr_test:
      - expr: sum(slo:loopwarden_slo_burn:ratio{window="1h",span="long"})
        eval_time: 50m
        exp_samples: [{ labels: "{}", value: 2 }]
