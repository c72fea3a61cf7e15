# For `promtool test rules`. A case without exp_alerts expects silence.
rule_files: [../../dashboards/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a job stops after 10 minutes and one never starts, while one ends and one is healthy
    interval: 1m
    input_series:
      - {series: 'thresher_job_workers{job_name="stuck"}', values: 4x30}
      - {series: 'thresher_job_steps_total{job_name="stuck"}', values: 0+60x10 600x19}
      - {series: 'thresher_job_workers{job_name="stuck", client="other"}', values: 4x30}
      - {series: 'thresher_job_steps_total{job_name="stuck", client="other"}', values: 0+60x30}
      - {series: 'thresher_job_workers{job_name="ended"}', values: 4x10 stale}
      - {series: 'thresher_job_steps_total{job_name="ended"}', values: 0+60x10 stale}
      - {series: 'thresher_job_workers{job_name="new"}', values: _x15 4x15}
    alert_rule_test:
      - {alertname: ThresherJobStalled, eval_time: 18m}
      - alertname: ThresherJobStalled
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: stuck}
            exp_annotations:
              summary: Job stuck is running but commits no steps.
              runbook: docs/reference/runbook.md#thresherjobstalled
          - exp_labels: {severity: warning, job_name: new}
            exp_annotations:
              summary: Job new is running but commits no steps.
              runbook: docs/reference/runbook.md#thresherjobstalled

  - name: two shards wait for one rank, which then arrives
    interval: 1m
    input_series:
      - {series: 'thresher_job_waiting_seconds{job_name="a", rank="3", shard="0"}', values: 30+60x2 stale}
      - {series: 'thresher_job_waiting_seconds{job_name="a", rank="3", shard="1"}', values: 29+60x2 stale}
    alert_rule_test:
      - {alertname: ThresherJobWaitingForRank, eval_time: 1m}
      - alertname: ThresherJobWaitingForRank
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: a, rank: "3"}
            exp_annotations:
              summary: Job a has been waiting for rank 3 for 2m 30s.
              runbook: docs/reference/runbook.md#thresherjobwaitingforrank
      - {alertname: ThresherJobWaitingForRank, eval_time: 3m}

  - name: densities too high and too low, while one job has uneven shards and one is idle
    interval: 1m
    input_series:
      - {series: 'thresher_job_target_density_ratio{job_name="high"}', values: 0.01x30}
      - {series: 'thresher_job_offered_values_total{job_name="high"}', values: 0+10000x30}
      - {series: 'thresher_job_selected_values_total{job_name="high"}', values: 0+130x30}
      - {series: 'thresher_job_target_density_ratio{job_name="low"}', values: 0.01x30}
      - {series: 'thresher_job_offered_values_total{job_name="low"}', values: 0+10000x30}
      - {series: 'thresher_job_selected_values_total{job_name="low"}', values: 0+70x30}
      - {series: 'thresher_job_target_density_ratio{job_name="uneven", shard="0"}', values: 0.01x30}
      - {series: 'thresher_job_offered_values_total{job_name="uneven", shard="0"}', values: 0+5000x30}
      - {series: 'thresher_job_offered_values_total{job_name="uneven", shard="1"}', values: 0+5000x30}
      - {series: 'thresher_job_selected_values_total{job_name="uneven", shard="0"}', values: 0+20x30}
      - {series: 'thresher_job_selected_values_total{job_name="uneven", shard="1"}', values: 0+100x30}
      - {series: 'thresher_job_target_density_ratio{job_name="idle"}', values: 0.01x30}
      - {series: 'thresher_job_offered_values_total{job_name="idle"}', values: 10000x30}
      - {series: 'thresher_job_selected_values_total{job_name="idle"}', values: 100x30}
    alert_rule_test:
      - {alertname: ThresherDensityOffTarget, eval_time: 14m}
      - alertname: ThresherDensityOffTarget
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: high}
            exp_annotations:
              summary: The density of job high is more than 25% off its target.
              runbook: docs/reference/runbook.md#thresherdensityofftarget
          - exp_labels: {severity: warning, job_name: low}
            exp_annotations:
              summary: The density of job low is more than 25% off its target.
              runbook: docs/reference/runbook.md#thresherdensityofftarget

  - name: one rank lags from minute 10 on, one a little, and one once for a checkpoint
    interval: 1m
    input_series:
      - {series: 'thresher_job_rank_lag_seconds_total{job_name="a", rank="0"}', values: 0x4 100x25}
      - {series: 'thresher_job_rank_lag_seconds_total{job_name="a", rank="1"}', values: 0+9x30}
      - {series: 'thresher_job_rank_lag_seconds_total{job_name="a", rank="2"}', values: 0x9 0+30x20}
    alert_rule_test:
      - {alertname: ThresherStraggler, eval_time: 9m}
      - {alertname: ThresherStraggler, eval_time: 20m}
      - alertname: ThresherStraggler
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a, rank: "2"}
            exp_annotations:
              summary: Job a loses 50% of its time to rank 2.
              runbook: docs/reference/runbook.md#thresherstraggler

  - name: a residual grows without end, while others level off, are young or are warming up
    interval: 1m
    input_series:
      - {series: 'thresher_job_residual_norm{job_name="grows"}', values: 1x59 1+1x120}
      - {series: 'thresher_job_steps_total{job_name="grows"}', values: 0+600x180}
      - {series: 'thresher_job_target_density_ratio{job_name="grows"}', values: 0.01x180}
      - {series: 'thresher_job_residual_norm{job_name="levels"}', values: 1x59 10x120}
      - {series: 'thresher_job_steps_total{job_name="levels"}', values: 0+600x180}
      - {series: 'thresher_job_target_density_ratio{job_name="levels"}', values: 0.01x180}
      - {series: 'thresher_job_residual_norm{job_name="young"}', values: 1x59 1+1x120}
      - {series: 'thresher_job_steps_total{job_name="young"}', values: 0+5x180}
      - {series: 'thresher_job_target_density_ratio{job_name="young"}', values: 0.01x180}
      - {series: 'thresher_job_residual_norm{job_name="warm"}', values: 1x59 1+1x120}
      - {series: 'thresher_job_steps_total{job_name="warm"}', values: 0+600x180}
      - {series: 'thresher_job_target_density_ratio{job_name="warm"}', values: 0.25-0.001x180}
    alert_rule_test:
      - {alertname: ThresherResidualGrowing, eval_time: 95m}
      - alertname: ThresherResidualGrowing
        eval_time: 115m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: grows}
            exp_annotations:
              summary: The residual of job grows keeps growing.
              runbook: docs/reference/runbook.md#thresherresidualgrowing

  - name: a shard stops answering and one vanishes, while one moves and an embedded one ends
    interval: 1m
    input_series:
      - {series: 'up{service="thresher", shard="mute"}', values: 1x4 0x40}
      - {series: 'up{service="thresher", shard="gone"}', values: 1x4 stale}
      - {series: 'up{service="thresher", shard="moved", pod="old"}', values: 1x4 0x40}
      - {series: 'up{service="thresher", shard="moved", pod="new"}', values: _x6 1x40}
      - {series: 'up{service="thresher-embedded", shard="trainer"}', values: 1x4 0x40}
    alert_rule_test:
      - {alertname: ThresherShardDown, eval_time: 6m}
      - alertname: ThresherShardDown
        eval_time: 8m
        exp_alerts:
          - &mute
            exp_labels: {severity: critical, shard: mute}
            exp_annotations:
              summary: Shard mute is down, and its jobs are waiting for it.
              runbook: docs/reference/runbook.md#threshersharddown
          - exp_labels: {severity: critical, shard: gone}
            exp_annotations:
              summary: Shard gone is down, and its jobs are waiting for it.
              runbook: docs/reference/runbook.md#threshersharddown
      # By now a shard that was removed on purpose is forgotten.
      - {alertname: ThresherShardDown, eval_time: 40m, exp_alerts: [*mute]}

  - name: a shard restarts twice in one pod and then in another, while one is upgraded once
    interval: 1m
    input_series:
      - {series: 'thresher_start_time_seconds{service="thresher", shard="0", pod="a"}', values: 1x4 300x4 600x4 stale}
      - {series: 'thresher_start_time_seconds{service="thresher", shard="0", pod="b"}', values: _x15 900x40}
      - {series: 'thresher_start_time_seconds{service="thresher", shard="1"}', values: 1x4 300x50}
      - {series: 'thresher_start_time_seconds{service="thresher-embedded", shard="trainer"}', values: 0+60x50}
    alert_rule_test:
      - {alertname: ThresherShardRestarting, eval_time: 14m}
      - alertname: ThresherShardRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, shard: "0"}
            exp_annotations:
              summary: Shard 0 has restarted 3 times in 30 minutes.
              runbook: docs/reference/runbook.md#threshershardrestarting
      - {alertname: ThresherShardRestarting, eval_time: 40m}

  - name: an elastic job falls below min_workers, and another is scaled down and loses late workers
    interval: 1m
    input_series:
      - {series: 'thresher_job_workers{job_name="few"}', values: 3x4 1x20}
      - {series: 'thresher_job_min_workers{job_name="few"}', values: 2x25}
      - {series: 'thresher_job_workers{job_name="fixed"}', values: 1x25}
      - {series: 'thresher_job_drops_total{job_name="many", cause="left"}', values: 0+5x25}
      - {series: 'thresher_job_drops_total{job_name="many", cause="late"}', values: 0x9 0+2x15}
    alert_rule_test:
      - {alertname: ThresherTooFewWorkers, eval_time: 6m}
      - alertname: ThresherTooFewWorkers
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: few}
            exp_annotations:
              summary: Job few has 1 members, and is waiting for more.
              runbook: docs/reference/runbook.md#threshertoofewworkers
      - {alertname: ThresherWorkersDropped, eval_time: 13m}
      - alertname: ThresherWorkersDropped
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: many, cause: late}
            exp_annotations:
              summary: "Job many keeps losing workers: late."
              runbook: docs/reference/runbook.md#thresherworkersdropped

  - name: one change of a worker is dropped
    interval: 1m
    input_series:
      - {series: 'thresher_job_broken_changes_total{job_name="flip"}', values: 0x9 1x30}
      - {series: 'thresher_job_broken_rank{job_name="flip"}', values: _x10 2x30}
      - {series: 'thresher_job_broken_changes_total{job_name="healthy"}', values: 0x40}
    alert_rule_test:
      - {alertname: ThresherBrokenWorker, eval_time: 9m}
      - alertname: ThresherBrokenWorker
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: flip}
            exp_annotations:
              summary: Job flip has dropped a broken change of rank 2.
              runbook: docs/reference/runbook.md#thresherbrokenworker
      - {alertname: ThresherBrokenWorker, eval_time: 30m}

  - name: a keeper fails for long to store one job, for a moment another, and never a third
    interval: 1m
    input_series:
      - {series: 'thresher_kept_failing{job_name="full", shard="hub"}', values: 0x4 1x9 0x10}
      - {series: 'thresher_kept_failing{job_name="blip", shard="hub"}', values: 0x5 1x1 0x17}
      - {series: 'thresher_kept_failing{job_name="healthy", shard="hub"}', values: 0x25}
    alert_rule_test:
      - {alertname: ThresherKeeperFailing, eval_time: 6m}
      - alertname: ThresherKeeperFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: full, shard: hub}
            exp_annotations:
              summary: The keeper at hub cannot store job full.
              runbook: docs/reference/runbook.md#thresherkeeperfailing
      - {alertname: ThresherKeeperFailing, eval_time: 16m}
