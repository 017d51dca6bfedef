receivers:
  otlp:
    protocols:
      grpc: { endpoint: "127.0.0.1:4317" }
      http: { endpoint: "127.0.0.1:4318" }

processors:
  # Prometheus scrapes the daemon, and would count its runs twice.
  filter/scraped:
    metrics:
      metric: ['resource.attributes["loopwarden.sender"] == "daemon"']

exporters:
  otlphttp/jaeger: { endpoint: "http://127.0.0.1:14318" }
  otlphttp/prometheus: { endpoint: "http://127.0.0.1:9090/api/v1/otlp" }
  otlphttp/loki: { endpoint: "http://127.0.0.1:3100/otlp" }

service:
  pipelines:
    traces: { receivers: [otlp], exporters: [otlphttp/jaeger] }
    metrics: { receivers: [otlp], processors: [filter/scraped], exporters: [otlphttp/prometheus] }
    logs: { receivers: [otlp], exporters: [otlphttp/loki] }
