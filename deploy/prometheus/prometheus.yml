global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: levee
    static_configs: [{ targets: ["levee-1:9080", "levee-2:9080"] }]
  - job_name: redis
    static_configs: [{ targets: ["redis-exporter:9121"] }]
