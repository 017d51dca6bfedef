# The host's network lets Prometheus reach a daemon on loopback. Every port here is on loopback too.
name: loopwarden

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=45d
      - --web.listen-address=127.0.0.1:9090
      - --web.enable-otlp-receiver
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
  alertmanager:
    image: prom/alertmanager:v0.28.1
    network_mode: host
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
    volumes: ["./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
  collector:
    image: otel/opentelemetry-collector:0.130.0
    network_mode: host
    volumes: ["./collector.yml:/etc/otelcol/config.yaml:ro"]
  jaeger:
    image: jaegertracing/jaeger:2.8.0
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:14318:4318"]
  loki:
    image: grafana/loki:3.5.0
    ports: ["127.0.0.1:3100:3100"]

volumes:
  prometheus:
  grafana:
