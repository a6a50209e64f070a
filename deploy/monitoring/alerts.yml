# Alert rules for dasedge boards. They expect a scrape job named "dasedge", with an interval of at
# most 5 s so that no short alarm falls between two scrapes. docs/operations.md describes the set-up.
groups:
  - name: dasedge
    rules:
      - alert: DasedgeUnreachable
        expr: up{job="dasedge"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus cannot reach {{ $labels.instance }}, so its state is unknown."
      - alert: DasedgeNotDetecting
        expr: dasedge_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Detection has stopped on {{ $labels.instance }}."
      - alert: DasedgeCriticalAlarm
        expr: max_over_time(dasedge_severity_alarms{severity="critical"}[1m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has a critical intrusion alarm."
      - alert: DasedgeWarningAlarm
        expr: max_over_time(dasedge_severity_alarms{severity="warning"}[1m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has an intrusion warning."
      - alert: DasedgeCriticalFault
        expr: dasedge_severity_faults{severity="critical"} > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has a fault during which an attack could be missed."
      - alert: DasedgeFault
        expr: dasedge_fault == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has had the fault {{ $labels.kind }} for ten minutes."
      - alert: DasedgeHighLoad
        expr: avg_over_time(dasedge_load_ratio[10m]) > 0.8
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is close to overload."
      - alert: DasedgeHot
        expr: dasedge_temperature_celsius > 80
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is above 80 degrees Celsius."
      - alert: DasedgeThrottled
        expr: dasedge_throttled == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has lowered its speed. Check its cooling and its power supply."
      - alert: DasedgeNotCommissioned
        expr: dasedge_commissioned == 0
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has run for a day without being commissioned."
