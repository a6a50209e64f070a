# Run with: promtool test rules alerts-test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 15s
    input_series:
      - series: 'up{job="dasedge", instance="north"}'
        values: "1x8 0x20"
      - series: 'dasedge_severity_alarms{instance="north", severity="critical"}'
        values: "0 0 0 0 1 0x20"
    alert_rule_test:
      - eval_time: 45s
        alertname: DasedgeCriticalAlarm
      - eval_time: 90s
        alertname: DasedgeCriticalAlarm
        exp_alerts:
          - exp_labels: { instance: north, severity: critical }
            exp_annotations: { summary: north has a critical intrusion alarm. }
      - eval_time: 2m
        alertname: DasedgeUnreachable
      - eval_time: 4m
        alertname: DasedgeUnreachable
        exp_alerts:
          - exp_labels: { job: dasedge, instance: north, severity: critical }
            exp_annotations: { summary: "Prometheus cannot reach north, so its state is unknown." }
