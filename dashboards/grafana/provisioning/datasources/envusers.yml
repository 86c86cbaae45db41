apiVersion: 1

datasources:
  - name: envusers
    uid: envusers
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape interval, from which Grafana works out $__rate_interval.
      timeInterval: 2s
