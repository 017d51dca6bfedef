groups:
  # An increase is the difference of a counter's extremes, since increase() extrapolates and would weigh a short run
  # that pushed two samples above a long one. Only a counter that was reset, as on a rebuilt host, needs increase().
  - name: loopwarden-slo
    rules:
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 1h, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[1h]) and resets(loopwarden_slo_runs_total[1h]) > 0
            or max_over_time(loopwarden_slo_runs_total[1h]) - min_over_time(loopwarden_slo_runs_total[1h]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 1h, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[1h]) and resets(loopwarden_slo_bad_runs_total[1h]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[1h]) - min_over_time(loopwarden_slo_bad_runs_total[1h]))
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 1h, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[5m]) and resets(loopwarden_slo_runs_total[5m]) > 0
            or max_over_time(loopwarden_slo_runs_total[5m]) - min_over_time(loopwarden_slo_runs_total[5m]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 1h, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[5m]) and resets(loopwarden_slo_bad_runs_total[5m]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[5m]) - min_over_time(loopwarden_slo_bad_runs_total[5m]))
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 6h, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[6h]) and resets(loopwarden_slo_runs_total[6h]) > 0
            or max_over_time(loopwarden_slo_runs_total[6h]) - min_over_time(loopwarden_slo_runs_total[6h]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 6h, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[6h]) and resets(loopwarden_slo_bad_runs_total[6h]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[6h]) - min_over_time(loopwarden_slo_bad_runs_total[6h]))
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 6h, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[30m]) and resets(loopwarden_slo_runs_total[30m]) > 0
            or max_over_time(loopwarden_slo_runs_total[30m]) - min_over_time(loopwarden_slo_runs_total[30m]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 6h, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[30m]) and resets(loopwarden_slo_bad_runs_total[30m]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[30m]) - min_over_time(loopwarden_slo_bad_runs_total[30m]))
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 3d, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[3d]) and resets(loopwarden_slo_runs_total[3d]) > 0
            or max_over_time(loopwarden_slo_runs_total[3d]) - min_over_time(loopwarden_slo_runs_total[3d]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 3d, span: long }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[3d]) and resets(loopwarden_slo_bad_runs_total[3d]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[3d]) - min_over_time(loopwarden_slo_bad_runs_total[3d]))
      - record: slo:loopwarden_slo_runs:increase
        labels: { window: 3d, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_runs_total[6h]) and resets(loopwarden_slo_runs_total[6h]) > 0
            or max_over_time(loopwarden_slo_runs_total[6h]) - min_over_time(loopwarden_slo_runs_total[6h]))
      - record: slo:loopwarden_slo_bad_runs:increase
        labels: { window: 3d, span: short }
        expr: >
          sum by (slo) (increase(loopwarden_slo_bad_runs_total[6h]) and resets(loopwarden_slo_bad_runs_total[6h]) > 0
            or max_over_time(loopwarden_slo_bad_runs_total[6h]) - min_over_time(loopwarden_slo_bad_runs_total[6h]))
      - record: slo:loopwarden_slo_burn:ratio
        expr: >
          slo:loopwarden_slo_bad_runs:increase / (slo:loopwarden_slo_runs:increase > 0)
          / on (slo) group_left () (1 - max by (slo) (last_over_time(loopwarden_slo_objective_ratio[3d])))
      # Over its threshold, with enough runs, and not contradicted by the short window. An empty one contradicts nothing.
      - record: slo:loopwarden_slo_burn:alarming
        expr: >
          (slo:loopwarden_slo_burn:ratio{span="long"}
            > on (slo, window) max by (slo, window) (last_over_time(loopwarden_slo_burn_threshold[3d])))
          and on (slo, window) (slo:loopwarden_slo_runs:increase{span="long"}
            >= on (slo) group_left max by (slo) (last_over_time(loopwarden_slo_min_runs[3d])))
          unless on (slo, window) (slo:loopwarden_slo_burn:ratio{span="short"}
            <= on (slo, window) max by (slo, window) (last_over_time(loopwarden_slo_burn_threshold[3d])))
