groups:
  - name: loopwarden-alerts
    rules:
      - alert: LoopwardenAgentStalled
        expr: sum by (agent, label) (loopwarden_runs_live{state="stalled"}) > 0
        labels: { severity: page }
        annotations:
          summary: "A {{ $labels.agent }} run in {{ $labels.label }} has stalled"
          runbook: "`loopwarden ps` names it and `show RUN` quotes the loop. `stop RUN` ends it and saves its work."
      - alert: LoopwardenIncidentWaiting
        expr: sum by (agent, label) (loopwarden_incidents_waiting) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "An incident of {{ $labels.agent }} in {{ $labels.label }} waits for a person"
          runbook: "`loopwarden incidents` lists them. Deal with the cause, then `ack INCIDENT`."
      - alert: LoopwardenErrorBudgetBurning
        expr: max by (slo) (slo:loopwarden_slo_burn:alarming{window!="3d"})
        labels: { severity: page }
        annotations:
          summary: "The SLO {{ $labels.slo }} is burning its error budget fast"
          runbook: "`loopwarden ps --all` shows the latest endings. Look for one cause in their findings, such as a lost login."
      - alert: LoopwardenErrorBudgetLeaking
        expr: max by (slo) (slo:loopwarden_slo_burn:alarming{window="3d"})
        labels: { severity: ticket }
        annotations:
          summary: "The SLO {{ $labels.slo }} will not last its window"
          runbook: "`loopwarden slo` shows what is left. Find the label that fails most on the fleet dashboard."
      - alert: LoopwardenErrorBudgetSpent
        expr: max by (slo) (loopwarden_slo_budget_spent) > 0
        labels: { severity: ticket }
        annotations:
          summary: "The SLO {{ $labels.slo }} has spent its error budget"
          runbook: "Launches may be slowed or frozen. Mend the cause, then `loopwarden slo override NAME --reason TEXT`."
      - alert: LoopwardenPlanNearlyUsed
        expr: max by (agent, window) (loopwarden_quota_used_ratio) > 0.9
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.agent }} has used over 90% of its {{ $labels.window }}"
          runbook: "`loopwarden show RUN --json` has the reset time. Stop the runs that matter least."
      - alert: LoopwardenDaemonDown
        expr: up{job="loopwarden"} == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer"
          runbook: "Runs go on, unseen by these alerts. Start `loopwarden serve`; it catches up from the journals."
      - alert: LoopwardenPolicyInvalid
        expr: loopwarden_daemon_policy_valid == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The daemon at {{ $labels.instance }} refused an edit to its policy"
          runbook: "The last good policy is in force. `loopwarden policy check` names the line."
      - alert: LoopwardenTelemetryNotArriving
        expr: sum by (instance) (increase(loopwarden_daemon_export_failures_total[10m])) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "OTLP export from {{ $labels.instance }} keeps failing"
          runbook: "The daemon's log has the reason. What is retried is kept for a day; what the collector refuses is dropped."
