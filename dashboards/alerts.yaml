# Prometheus rules. Each has an entry in docs/reference/runbook.md and a test in tests/dashboards.
# A job is known by its namespace, client and name, of which the first two may be absent.
groups:
  - name: thresher-jobs
    rules:
      # `unless` also catches a job that has never made a step.
      - alert: ThresherJobStalled
        expr: |
          max by (namespace, client, job_name) (thresher_job_workers)
          unless
          sum by (namespace, client, job_name) (rate(thresher_job_steps_total[5m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_name }} is running but commits no steps.
          runbook: docs/reference/runbook.md#thresherjobstalled

      # In time to act before the workers' default timeout of 300 s ends the job.
      - alert: ThresherJobWaitingForRank
        expr: max by (namespace, client, job_name, rank) (thresher_job_waiting_seconds) > 120
        labels:
          severity: critical
        annotations:
          summary: >-
            Job {{ $labels.job_name }} has been waiting for rank {{ $labels.rank }}
            for {{ $value | humanizeDuration }}.
          runbook: docs/reference/runbook.md#thresherjobwaitingforrank

      - alert: ThresherTooFewWorkers
        expr: |
          max by (namespace, client, job_name) (thresher_job_workers)
          < max by (namespace, client, job_name) (thresher_job_min_workers)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Job {{ $labels.job_name }} has {{ $value }} members, and is waiting for more.
          runbook: docs/reference/runbook.md#threshertoofewworkers

      - alert: ThresherWorkersDropped
        expr: |
          sum by (namespace, client, job_name, cause) (increase(thresher_job_drops_total{cause!="left"}[15m]))
          > 10
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_name }} keeps losing workers: {{ $labels.cause }}."
          runbook: docs/reference/runbook.md#thresherworkersdropped

      - alert: ThresherBrokenWorker
        expr: |
          max by (namespace, client, job_name) (thresher_job_broken_rank)
          and
          sum by (namespace, client, job_name) (increase(thresher_job_broken_changes_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_name }} has dropped a broken change of rank {{ $value }}.
          runbook: docs/reference/runbook.md#thresherbrokenworker

      # The target is averaged over the same window as the density, since a warm-up moves it.
      - alert: ThresherDensityOffTarget
        expr: |
          abs(
            sum by (namespace, client, job_name) (rate(thresher_job_selected_values_total[5m]))
            / sum by (namespace, client, job_name) (rate(thresher_job_offered_values_total[5m]))
            / max by (namespace, client, job_name) (avg_over_time(thresher_job_target_density_ratio[5m]))
            - 1
          ) > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The density of job {{ $labels.job_name }} is more than 25% off its target.
          runbook: docs/reference/runbook.md#thresherdensityofftarget

      - alert: ThresherStraggler
        expr: |
          sum by (namespace, client, job_name, rank) (rate(thresher_job_rank_lag_seconds_total[5m]))
          > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_name }} loses {{ $value | humanizePercentage }} of its time
            to rank {{ $labels.rank }}.
          runbook: docs/reference/runbook.md#thresherstraggler

      # A healthy residual grows too: during a warm-up, and until each value has had a few turns,
      # which come about every 1 / density steps.
      - alert: ThresherResidualGrowing
        expr: |
          max by (namespace, client, job_name) (avg_over_time(thresher_job_residual_norm[10m]))
          > 1.5 * max by (namespace, client, job_name) (avg_over_time(thresher_job_residual_norm[10m] offset 30m))
          and
          max by (namespace, client, job_name) (thresher_job_steps_total * thresher_job_target_density_ratio) > 10
          unless
          max by (namespace, client, job_name) (changes(thresher_job_target_density_ratio[40m])) > 0
        for: 45m
        labels:
          severity: warning
        annotations:
          summary: The residual of job {{ $labels.job_name }} keeps growing.
          runbook: docs/reference/runbook.md#thresherresidualgrowing

  - name: thresher-shards
    rules:
      # The job trains on, so nothing else shows that it would be lost with its workers.
      - alert: ThresherKeeperFailing
        expr: max by (namespace, shard, client, job_name) (thresher_kept_failing) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The keeper at {{ $labels.shard }} cannot store job {{ $labels.job_name }}.
          runbook: docs/reference/runbook.md#thresherkeeperfailing

      # A pod that cannot be scheduled is no target at all, so this looks back for missing ones.
      - alert: ThresherShardDown
        expr: |
          max by (namespace, shard) (present_over_time(up{service="thresher"}[30m]))
          unless
          max by (namespace, shard) (up{service="thresher"}) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Shard {{ $labels.shard }} is down, and its jobs are waiting for it.
          runbook: docs/reference/runbook.md#threshersharddown

      # The subquery follows a shard from pod to pod, whose series differ in other labels.
      - alert: ThresherShardRestarting
        expr: |
          changes(max by (namespace, shard) (thresher_start_time_seconds{service="thresher"})[30m:30s])
          >= 3
        labels:
          severity: warning
        annotations:
          summary: Shard {{ $labels.shard }} has restarted {{ $value }} times in 30 minutes.
          runbook: docs/reference/runbook.md#threshershardrestarting
