groups:
  - name: envusers-server
    rules:
      - alert: EpisodesFailing
        expr: |
          sum without (outcome) (rate(envusers_episodes_total{outcome="failed"}[1m]))
            / sum without (outcome) (rate(envusers_episodes_total{outcome=~"ok|failed"}[1m])) > 0.01
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of episodes are failing."
      - alert: ServerStalled
        expr: |
          min_over_time(envusers_in_flight[2m]) > 0
            unless sum without (operation) (rate(envusers_operation_duration_seconds_count[2m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Calls are waiting, and none has ended for minutes.
      - alert: ServerKeepsSessions
        expr: envusers_server_sessions > 1.1 * envusers_sessions + 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The server holds more sessions than the test has open. It leaks them, or has other clients.
      - alert: ServerNearDescriptorLimit
        expr: envusers_server_descriptors_used_ratio > 0.9
        labels: {severity: warning}
        annotations:
          summary: "The server uses {{ $value | humanizePercentage }} of its open-file limit."
      - alert: ServerMachineOutOfMemory
        expr: envusers_server_machine_memory_ratio > 0.95
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "The server's machine uses {{ $value | humanizePercentage }} of its memory."
      - alert: RunHasWarning
        expr: envusers_warning == 1
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "The run has the warning {{ $labels.code }}. Read it in the report before you trust a pass."

  # These say that the test cannot be trusted, not that the server is at fault.
  - name: envusers-generator
    rules:
      - alert: GeneratorLagging
        expr: histogram_quantile(0.99, rate(envusers_generator_lag_seconds_bucket[1m])) > 0.25
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: The generator cannot keep up. Add --processes, with a free core for each.
      - alert: WorkerLost
        expr: envusers_generator_workers{state="lost"} > 0
        labels: {severity: critical}
        annotations:
          summary: A worker was lost, so the run is invalid.
