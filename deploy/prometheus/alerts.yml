# Each alert has an entry of the same name in docs/runbook.md.
groups:
  - name: levee
    rules:
      - record: route:levee_reads:rate5m
        expr: |
          sum by (job, route) (rate(levee_requests_total{outcome!~"error|fallback|preflight"}[5m]))
          - sum by (job, route) (rate(levee_uncached_total{reason=~"method|cache-off"}[5m]))

      - alert: LeveeMissRatio
        expr: |
          1 - sum by (job, route) (rate(levee_requests_total{outcome=~"hit|stale|collapsed|stale_on_error"}[5m]))
            / (route:levee_reads:rate5m > 1)
          > 0.3
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 30% of reads on {{ $labels.route }} go to the origin" }

      - alert: LeveeStampede
        expr: sum by (job, route) (levee_waiters) > 100
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Requests on {{ $labels.route }} are piling up behind slow fetches" }

      - alert: LeveeNotFoundSurge
        expr: |
          (sum by (job, route) (rate(levee_not_found_total[5m])) > 10)
            / sum by (job, route) (rate(levee_requests_total[5m]))
          > 0.25
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Over a quarter of requests on {{ $labels.route }} are for things that do not exist" }

      - alert: LeveeBreakerOpen
        expr: max by (job, route) (levee_breaker_state) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The origin of {{ $labels.route }} keeps failing" }

      - alert: LeveeShedding
        expr: sum by (job, route) (rate(levee_refusals_total{limit=~"rate-limit|concurrency-limit|stream-limit"}[5m])) > 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Origin limits are turning away requests on {{ $labels.route }}" }

      - alert: LeveeQuotaLow
        expr: min by (job, origin) (levee_origin_quota_remaining / levee_origin_quota_limit) < 0.2
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Under a fifth of the quota of {{ $labels.origin }} is left" }

      - alert: LeveeRedisDown
        expr: levee_redis_configured - levee_redis_up > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is serving without Redis" }

      - alert: LeveePurgeLag
        expr: levee_purge_lag_seconds > 10
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} may be serving what has been purged" }

      - alert: LeveeRedisConnections
        expr: redis_connected_clients / redis_config_maxclients > 0.8
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Redis at {{ $labels.instance }} is near its limit of connections" }

      - alert: LeveeRedisMemory
        expr: redis_memory_used_bytes / (redis_memory_max_bytes > 0) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Redis at {{ $labels.instance }} is nearly full" }
