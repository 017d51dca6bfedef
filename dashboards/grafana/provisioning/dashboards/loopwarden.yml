apiVersion: 1
providers:
  - name: loopwarden
    folder: loopwarden
    type: file
    options:
      path: /etc/grafana/dashboards
