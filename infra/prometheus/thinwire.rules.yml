# Alerting rules for Prometheus. docs/alerts/rules.md says how to use them.
groups:
  - name: thinwire-sites
    rules:
      # Looking back keeps an alert firing while the cloud restarts, so that nobody is paged twice.
      - alert: ThinwireAlert
        expr: >
          max by (pipeline, site, rule, source, severity)
          (last_over_time(thinwire_cloud_alert_raised[15m])) == 1
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.rule }}{{ with $labels.source }} ({{ . }}){{ end }}"
      - alert: ThinwireAlertUnknown
        expr: >
          max by (pipeline, site, rule) (thinwire_cloud_alert_unknown{source=""}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.rule }} cannot be judged, because input is missing"

  - name: thinwire-jobs
    rules:
      - alert: ThinwireJobDown
        expr: up{job=~"thinwire.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: ThinwireJobUnhealthy
        expr: min by (job, instance) ({__name__=~"thinwire_(edge|bridge|cloud)_healthy"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is unhealthy, and its /health says why"
      - alert: ThinwireDataLost
        expr: sum by (job, instance, cause) ({__name__=~"thinwire_(edge|bridge|cloud)_lost_total"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has lost data since it started ({{ $labels.cause }})"
      - alert: ThinwireCloudBehind
        expr: thinwire_cloud_records_behind > 1000 and deriv(thinwire_cloud_records_behind[10m]) >= 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is behind Kafka, and is not catching up"
      - alert: ThinwireOutboxGrowing
        expr: thinwire_edge_outbox_frames > 100 and deriv(thinwire_edge_outbox_frames[10m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} makes frames faster than it gets receipts"
      - alert: ThinwireRefreshDue
        expr: thinwire_cloud_refresh_due > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "The frames that reach {{ $labels.instance }} have drifted, so a refresh is due"
