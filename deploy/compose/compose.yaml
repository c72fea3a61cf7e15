# Two shards, Prometheus and Grafana, for trying thresher on one machine. See docs/reference/monitoring.md.
# The shards have no keys and Grafana no login, so every port is published on loopback only.
name: thresher

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *service
  build: {context: ../.., dockerfile: deploy/image/Dockerfile}
  command: [serve, --listen, "0.0.0.0:7470", --metrics-listen, "0.0.0.0:7471", --insecure]
  read_only: true

services:
  thresher-0:
    <<: *shard
    ports: ["127.0.0.1:7470:7470"]

  thresher-1:
    <<: *shard
    ports: ["127.0.0.1:7480:7470"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/thresher.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/thresher.yaml:ro
      - ../../dashboards/fleet.json:/etc/grafana/dashboards/fleet.json:ro
      - ../../dashboards/job.json:/etc/grafana/dashboards/job.json:ro

volumes:
  prometheus:
