rule_files: [alerts.yml]

tests:
  - name: every alert fires in trouble
    interval: 1m
    input_series:
      - { series: 'levee_requests_total{job="levee",route="api",outcome="hit"}', values: 0+1200x20 }
      - { series: 'levee_requests_total{job="levee",route="api",outcome="miss"}', values: 0+1200x20 }
      - { series: 'levee_requests_total{job="levee",route="api",outcome="uncached"}', values: 0x20 }
      - { series: 'levee_uncached_total{job="levee",route="api",reason="method"}', values: 0x20 }
      - { series: 'levee_not_found_total{job="levee",route="api"}', values: 0+1200x20 }
      - { series: 'levee_waiters{job="levee",route="api"}', values: 500x20 }
      - { series: 'levee_breaker_state{job="levee",route="api"}', values: 2x20 }
      - { series: 'levee_refusals_total{job="levee",route="api",limit="rate-limit"}', values: 0+600x20 }
      - { series: 'levee_origin_quota_remaining{job="levee",origin="api"}', values: 10x20 }
      - { series: 'levee_origin_quota_limit{job="levee",origin="api"}', values: 100x20 }
      - { series: 'levee_redis_configured{instance="a"}', values: 1x20 }
      - { series: 'levee_redis_up{instance="a"}', values: 0x20 }
      - { series: 'levee_redis_configured{instance="alone"}', values: 0x20 }
      - { series: 'levee_redis_up{instance="alone"}', values: 0x20 }
      - { series: 'levee_purge_lag_seconds{instance="a"}', values: 0+60x20 }
      - { series: 'redis_connected_clients{instance="r"}', values: 9000x20 }
      - { series: 'redis_config_maxclients{instance="r"}', values: 10000x20 }
      - { series: 'redis_memory_used_bytes{instance="r"}', values: 95x20 }
      - { series: 'redis_memory_max_bytes{instance="r"}', values: 100x20 }
    alert_rule_test:
      - alertname: LeveeMissRatio
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, route: api, severity: warning }
            exp_annotations: { summary: "Over 30% of reads on api go to the origin" }
      - alertname: LeveeStampede
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, route: api, severity: warning }
            exp_annotations: { summary: "Requests on api are piling up behind slow fetches" }
      - alertname: LeveeNotFoundSurge
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, route: api, severity: warning }
            exp_annotations: { summary: "Over a quarter of requests on api are for things that do not exist" }
      - alertname: LeveeBreakerOpen
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, route: api, severity: critical }
            exp_annotations: { summary: "The origin of api keeps failing" }
      - alertname: LeveeShedding
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, route: api, severity: critical }
            exp_annotations: { summary: "Origin limits are turning away requests on api" }
      - alertname: LeveeQuotaLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: levee, origin: api, severity: warning }
            exp_annotations: { summary: "Under a fifth of the quota of api is left" }
      - alertname: LeveeRedisDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations: { summary: "a is serving without Redis" }
      - alertname: LeveePurgeLag
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations: { summary: "a may be serving what has been purged" }
      - alertname: LeveeRedisConnections
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: r, severity: warning }
            exp_annotations: { summary: "Redis at r is near its limit of connections" }
      - alertname: LeveeRedisMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: r, severity: warning }
            exp_annotations: { summary: "Redis at r is nearly full" }

  - name: every alert is quiet in health
    interval: 1m
    input_series:
      - { series: 'levee_requests_total{job="levee",route="api",outcome="hit"}', values: 0+6000x20 }
      - { series: 'levee_requests_total{job="levee",route="api",outcome="miss"}', values: 0+600x20 }
      - { series: 'levee_requests_total{job="levee",route="api",outcome="uncached"}', values: 0+6000x20 }
      - { series: 'levee_uncached_total{job="levee",route="api",reason="method"}', values: 0+6000x20 }
      - { series: 'levee_not_found_total{job="levee",route="api"}', values: 0+900x20 }
      - { series: 'levee_waiters{job="levee",route="api"}', values: 5x18 500 5 }
      - { series: 'levee_breaker_state{job="levee",route="api"}', values: 0x20 }
      - { series: 'levee_refusals_total{job="levee",route="api",limit="rate-limit"}', values: 0+6x20 }
      - { series: 'levee_origin_quota_remaining{job="levee",origin="api"}', values: 90x20 }
      - { series: 'levee_origin_quota_limit{job="levee",origin="api"}', values: 100x20 }
      - { series: 'levee_redis_configured{instance="a"}', values: 1x20 }
      - { series: 'levee_redis_up{instance="a"}', values: 1x20 }
      - { series: 'levee_redis_configured{instance="alone"}', values: 0x20 }
      - { series: 'levee_redis_up{instance="alone"}', values: 0x20 }
      - { series: 'levee_purge_lag_seconds{instance="a"}', values: 0.2x20 }
      - { series: 'redis_connected_clients{instance="r"}', values: 10x20 }
      - { series: 'redis_config_maxclients{instance="r"}', values: 10000x20 }
      - { series: 'redis_memory_used_bytes{instance="r"}', values: 95x20 }
      - { series: 'redis_memory_max_bytes{instance="r"}', values: 0x20 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
