# A plain Prometheus rule file. Rules about jobs drop the operator's own labels, so that an alert
# is the same one whichever operator leads.
groups:
  - name: drawbar-operator
    rules:
      - alert: DrawbarOperatorDown
        expr: absent(drawbar_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Drawbar operator leads.
          description: Running jobs train and save on, but none starts or recovers.
      - alert: DrawbarOperatorErrors
        expr: sum(rate(drawbar_operator_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Drawbar operator keeps meeting errors.
          description: Its log names the jobs and the errors.
      - alert: DrawbarWatchStuck
        expr: sum(increase(drawbar_operator_stuck_watches_total[30m])) > 1.5
        labels: {severity: warning}
        annotations:
          summary: The Drawbar operator's watches keep falling behind.
          description: It restarts them, and reacts late meanwhile. Look at what lies between it and the API server.
      - alert: DrawbarAgentsRefused
        expr: sum by (reason) (rate(drawbar_operator_agent_refusals_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Drawbar operator keeps refusing agents.
          description: "The reason is {{ $labels.reason }}. Its log has their addresses."

  - name: drawbar-jobs
    rules:
      - alert: DrawbarJobFailed
        expr: max by (job_namespace, job_name) (drawbar_job_phase{phase="Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: A training job has failed.
          description: &look "See: drawbar status -n {{ $labels.job_namespace }} {{ $labels.job_name }}"
      - alert: DrawbarJobCrashLooping
        expr: sum by (job_namespace, job_name) (increase(drawbar_job_failures_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: A training job has failed three times in half an hour.
          description: *look
      - alert: DrawbarJobNotStarting
        expr: max by (job_namespace, job_name) (drawbar_job_phase{phase=~"Starting|Recovering"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A training job has been starting or recovering for half an hour.
          description: *look
      - alert: DrawbarJobStalled
        expr: |
          max by (job_namespace, job_name) (changes(drawbar_job_step[5m])) == 0
          and max by (job_namespace, job_name) (drawbar_job_phase{phase="Running"}) == 1
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: A running training job has made no step for half an hour.
          description: *look
      - alert: DrawbarLossNotFinite
        # Times zero, only NaN and the infinities are not zero.
        expr: |
          max by (job_namespace, job_name) (drawbar_job_loss) * 0 != 0
          and max by (job_namespace, job_name) (drawbar_job_phase{phase="Running"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A training job's loss is NaN or infinite.
          description: *look
      - alert: DrawbarCheckpointFailing
        expr: |
          max by (job_namespace, job_name) (drawbar_job_checkpoint_failing) == 1
          and max by (job_namespace, job_name) (drawbar_job_workers) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A training job cannot save, so all its new work is at risk.
          description: *look
      - alert: DrawbarCheckpointOld
        # The last term leaves out jobs that are not meant to save.
        expr: |
          max by (job_namespace, job_name) (drawbar_job_phase{phase="Running"}) == 1
          unless max by (job_namespace, job_name) (time() - drawbar_job_checkpoint_timestamp_seconds) < 3600
          and max by (job_namespace, job_name) (drawbar_job_checkpoint_failing)
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: A training job has run for two hours or more with no checkpoint.
          description: *look
      - alert: DrawbarGoodputLow
        expr: |
          max by (job_namespace, job_name) (drawbar_job_time_spent_seconds{use="kept"})
          / sum by (job_namespace, job_name) (drawbar_job_time_spent_seconds{use!~"queued|stopped"}) < 0.8
          and max by (job_namespace, job_name) (drawbar_job_workers) > 0
        for: 3h
        labels: {severity: info}
        annotations:
          summary: A training job keeps less than 80% of its time on its GPUs.
          description: *look
      - alert: DrawbarStraggler
        expr: max by (job_namespace, job_name, worker, node_name) (drawbar_job_straggler_slowdown_ratio)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One worker holds a training job up.
          description: >-
            Worker {{ $labels.worker }} of {{ $labels.job_namespace }}/{{ $labels.job_name }}, on
            {{ $labels.node_name }}, computes {{ $value | printf "%.1f" }} times as long as the others.
      - alert: DrawbarJobShrunk
        expr: |
          max by (job_namespace, job_name) (drawbar_job_desired_workers - drawbar_job_workers) > 0
          and max by (job_namespace, job_name) (drawbar_job_phase{phase="Running"}) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: An elastic training job has run below its size for an hour.
          description: *look
      - alert: DrawbarJobQueuedLong
        expr: max by (job_namespace, job_name) (drawbar_job_phase{phase="Queued"}) == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: A training job has waited six hours for room.
          description: *look
