# Scrapes `envusers run --metrics-port 9647`. For the web UI, the target is its own port, 8089.
global:
  scrape_interval: 2s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: envusers
    static_configs:
      - targets: ["127.0.0.1:9647"]
