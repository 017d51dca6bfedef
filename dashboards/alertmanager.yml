route:
  receiver: people
  group_by: [alertname]
  group_wait: 10s

receivers:
  # Add a webhook_configs, slack_configs or the like here. Until then alerts show only in Alertmanager's own page.
  - name: people
