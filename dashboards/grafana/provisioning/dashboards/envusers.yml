apiVersion: 1

providers:
  - name: envusers
    type: file
    options:
      # Set this variable for Grafana to the absolute path of grafana/dashboards.
      path: $ENVUSERS_DASHBOARDS
