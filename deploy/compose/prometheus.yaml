global:
  scrape_interval: 5s # Also in grafana-datasource.yaml.
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: thresher
    static_configs:
      - targets: ["thresher-0:7471"]
        labels: {service: thresher, shard: thresher-0}
      - targets: ["thresher-1:7471"]
        labels: {service: thresher, shard: thresher-1}
