rule_files: [../../infra/prometheus/thinwire.rules.yml]
evaluation_interval: 1m
tests:
  - name: an alert outlasts a restart of the cloud, and ends when it clears
    interval: 1m
    input_series:
      - series: thinwire_cloud_alert_raised{instance="c",pipeline="p",site="s",rule="hot",severity="critical"}
        values: 0 1 stale _x8 1 0
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 0m, exp_samples: [] }
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 12m, exp_samples: [] }
    alert_rule_test:
      - alertname: ThinwireAlert
        eval_time: 9m
        exp_alerts:
          - exp_labels: { pipeline: p, site: s, rule: hot, severity: critical }
            exp_annotations: { summary: "s: hot" }

  - name: each fault fires, and no sound job does
    interval: 1m
    input_series:
      - { series: 'thinwire_cloud_alert_unknown{site="s",rule="hot"}', values: 1x70 }
      - { series: 'up{job="thinwire",instance="bad"}', values: 0x70 }
      - { series: 'up{job="other",instance="good"}', values: 0x70 }
      - { series: 'thinwire_edge_healthy{instance="bad"}', values: 0x70 }
      - { series: 'thinwire_cloud_healthy{instance="good"}', values: 1x70 }
      - { series: 'thinwire_edge_lost_total{instance="bad",cause="full"}', values: 3x70 }
      - { series: 'thinwire_cloud_records_behind{instance="bad"}', values: 2000+10x70 }
      - { series: 'thinwire_cloud_records_behind{instance="good"}', values: 9000-10x70 }
      - { series: 'thinwire_edge_outbox_frames{instance="bad"}', values: 0+60x70 }
      - { series: 'thinwire_edge_outbox_frames{instance="good"}', values: 10x70 }
      - { series: 'thinwire_cloud_refresh_due{instance="bad"}', values: 1x70 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - { labels: '{instance="bad"}', value: 6 }
          - { labels: "{}", value: 1 }
