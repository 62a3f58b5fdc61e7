# LEVEE_ADMIN_TOKEN=choose-one docker compose -f deploy/compose/compose.yaml up --build
name: levee

x-image: &image
  build: { context: ../.., dockerfile: deploy/Dockerfile }

x-gateway: &gateway
  <<: *image
  environment:
    LEVEE_ADMIN_TOKEN: ${LEVEE_ADMIN_TOKEN:?set LEVEE_ADMIN_TOKEN to a token of your choice}
  volumes: ["./levee.toml:/etc/levee/levee.toml:ro"]
  depends_on: [redis, origin]
  read_only: true
  stop_grace_period: 30s

services:
  levee-1:
    <<: *gateway
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9080:9080"]
  levee-2:
    <<: *gateway
    ports: ["127.0.0.1:8081:8080", "127.0.0.1:9081:9080"]
  origin:
    <<: *image
    command: [demo, --api-only, --listen, "0.0.0.0:9000"]
    init: true
  redis:
    image: redis:8
    command: [redis-server, --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
  redis-exporter:
    image: oliver006/redis_exporter:v1.67.0
    command: [--redis.addr=redis://redis:6379]
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["../prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/levee-dashboards/overview.json
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/levee-dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
