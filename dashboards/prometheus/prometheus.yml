global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [recording.yml, alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: loopwarden
    static_configs:
      - targets: ["127.0.0.1:9464"]

# Runs that push for themselves do not arrive in order.
storage:
  tsdb:
    out_of_order_time_window: 30m
