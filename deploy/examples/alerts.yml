# Prometheus's alert rules for dcpd. They assume that the scrape job is named dcpd. Adapt the
# times to how often your jobs save.
groups:
  - name: dcpd
    rules:
      - alert: DcpdDown
        expr: up{job="dcpd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "dcpd on {{ $labels.instance }} does not answer"
      - alert: DcpdNothingDurable
        expr: max by (training_job) (dcpd_last_durable_age_seconds) > 7200
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.training_job }} has committed no checkpoint for two hours"
      - alert: DcpdFailures
        expr: increase(dcpd_failures_total{operation=~"save|snapshot|flush"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.operation }} has failed on {{ $labels.instance }}; dcpctl status says why"
      - alert: DcpdShortOfMemory
        expr: increase(dcpd_fallbacks_total{kind=~"streamed|waited|skipped_snapshot"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Saves on {{ $labels.instance }} lack memory ({{ $labels.kind }}); raise memory, or save less often"
      - alert: DcpdSlowPath
        expr: increase(dcpd_fallbacks_total{kind=~"gpu_copy|no_nccl|buffered_io"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has fallen back ({{ $labels.kind }}); run dcpctl doctor there"
      - alert: DcpdLongStalls
        expr: histogram_quantile(0.5, rate(dcpd_stall_seconds_bucket[1h])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Half of the saves on {{ $labels.instance }} take over 5 s to be staged"
