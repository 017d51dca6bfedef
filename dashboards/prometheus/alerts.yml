# A runbook's commands are for the host that the alert names.
groups:
  - name: loopwarden-alerts
    rules:
      - alert: LoopwardenAgentStalled
        expr: >
          loopwarden_incident_info{kind=~"stall|silence|health"}
          and on (host, run) loopwarden_run_info{state="stalled"}
        labels: { severity: page }
        annotations:
          summary: "The task {{ $labels.task }} has stalled on {{ $labels.host }}"
          runbook: "`loopwarden show {{ $labels.run }}` quotes the loop. `loopwarden ack {{ $labels.incident }}` ends this alert, and `loopwarden stop {{ $labels.run }}` ends the run."
          url: "{{ $labels.url }}"
      - alert: LoopwardenIncidentWaiting
        expr: loopwarden_incident_info
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ or $labels.task \"The fleet\" }} on {{ $labels.host }} waits for a person: {{ $labels.kind }}"
          runbook: "`loopwarden incidents` says why. Deal with the cause; `loopwarden ack {{ $labels.incident }}` ends this alert."
          url: "{{ $labels.url }}"
      - alert: LoopwardenErrorBudgetBurning
        expr: max by (slo) (slo:loopwarden_slo_burn:alarming{window!="3d"})
        labels: { severity: page }
        annotations:
          summary: "The SLO {{ $labels.slo }} is burning its error budget fast"
          runbook: "`loopwarden report --since 6h` groups the failures by cause. Look for one that many share, such as a lost login."
      - alert: LoopwardenErrorBudgetLeaking
        expr: max by (slo) (slo:loopwarden_slo_burn:alarming{window="3d"})
        labels: { severity: ticket }
        annotations:
          summary: "The SLO {{ $labels.slo }} will not last its window"
          runbook: "`loopwarden slo` shows what is left. The fleet dashboard has the failed runs by label."
      - alert: LoopwardenErrorBudgetSpent
        expr: max by (slo) (loopwarden_slo_budget_spent) > 0
        labels: { severity: ticket }
        annotations:
          summary: "The SLO {{ $labels.slo }} has spent its error budget"
          runbook: "Launches may be slowed or frozen. Mend the cause, then give `loopwarden slo override '{{ $labels.slo }}' --reason TEXT` on each host."
      - alert: LoopwardenPlanNearlyUsed
        expr: max by (agent, window) (loopwarden_quota_used_ratio) > 0.9
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.agent }} has used over 90% of its {{ $labels.window }}"
          runbook: "`loopwarden ps --agent {{ $labels.agent }} --json` has the reset time. Stop the runs that matter least."
      # Set this to what an hour may cost you.
      - alert: LoopwardenSpendingFast
        expr: >
          sum by (currency) (increase(loopwarden_cost_total[1h]) and resets(loopwarden_cost_total[1h]) > 0
            or max_over_time(loopwarden_cost_total[1h]) - min_over_time(loopwarden_cost_total[1h])) > 50
        labels: { severity: page }
        annotations:
          summary: "The fleet has spent {{ printf \"%.0f\" $value }} {{ $labels.currency }} in an hour"
          runbook: "`loopwarden report --since 1h` has the cost by task. `loopwarden pause --all` halts a host until `loopwarden resume --all`."
      - alert: LoopwardenSpendUnmetered
        expr: loopwarden_incident_info{kind="unmetered"}
        labels: { severity: ticket }
        annotations:
          summary: "The budget of {{ $labels.task }} on {{ $labels.host }} cannot see all that is spent"
          runbook: "`loopwarden show {{ $labels.run }}` says what is not counted. `loopwarden ack {{ $labels.incident }}` ends this alert."
          url: "{{ $labels.url }}"
      - alert: LoopwardenRunLost
        expr: sum by (instance) (increase(loopwarden_runs_ended_total{outcome="lost"}[1h])) > 0
        labels: { severity: ticket }
        annotations:
          summary: "A run on {{ $labels.instance }} was lost to a reboot or a kill"
          runbook: "`loopwarden ps --state lost` lists such runs, and `loopwarden recover` starts them again."
      - alert: LoopwardenBreakerOpen
        expr: loopwarden_breakers_open > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "A {{ $labels.scope }} breaker holds launches on {{ $labels.instance }}"
          runbook: "`loopwarden breakers` says why. Once the cause is mended, `loopwarden breakers reset NAME` closes it."
      - alert: LoopwardenMessagesUndelivered
        expr: >
          loopwarden_messages_undelivered{state="waiting"} > 0
          or delta(loopwarden_messages_undelivered{state="dead"}[1h]) > 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "Messages from {{ $labels.instance }} are not reaching a person"
          runbook: "`loopwarden notify outbox` has the reason, and `loopwarden incidents` what was missed."
      - alert: LoopwardenStateDiskFull
        expr: loopwarden_state_disk_used_ratio > 0.95
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The state disk of {{ $labels.instance }} is nearly full"
          runbook: "Once it is full, runs go unrecorded. `loopwarden prune --set retention.age=7d` removes old runs."
      - alert: LoopwardenValkeyDown
        expr: loopwarden_cluster_up == 0
        for: 2m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} cannot use Valkey"
          runbook: "The host keeps to its own share of each limit. `loopwarden doctor` has the reason."
      - alert: LoopwardenDaemonDown
        expr: up{job="loopwarden"} == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer"
          runbook: "Runs go on, unseen by these alerts. `loopwarden doctor` tells whether it hangs or has died. Restart its service; it catches up from the journals."
      - alert: LoopwardenPolicyInvalid
        expr: loopwarden_daemon_policy_valid == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The daemon at {{ $labels.instance }} refused an edit to its policy"
          runbook: "The last good policy is in force. The daemon's log names the line, as does `loopwarden policy check` when given the same --policy."
      - alert: LoopwardenTelemetryNotArriving
        expr: sum by (instance) (increase(loopwarden_daemon_export_failures_total[10m])) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "OTLP export from {{ $labels.instance }} keeps failing"
          runbook: "The daemon's log has the reason. What is retried is kept for a day; what the collector refuses is dropped."
