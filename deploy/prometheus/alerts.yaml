# For replicas that Prometheus scrapes as job "riffle". A page means that training has stopped or is slowed.
groups:
  - name: riffle
    rules:
      - alert: RiffleDown
        expr: absent(up{job="riffle"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No replica answers. Streams fail when their patience runs out.

      - alert: RiffleReplicaDown
        expr: up{job="riffle"} == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} does not answer. The other replicas do its work."

      - alert: RiffleReplicaRestarting
        expr: changes(process_start_time_seconds{job="riffle"}[30m]) >= 3
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check that its memory limit is well above --memory."

      - alert: RiffleTrainingWaitsForData
        expr: max by (recipe, job_name) (riffle_job_wait_ratio{split="train"}) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_name }} waits for data {{ $value | humanizePercentage }} of the time."

      - alert: RiffleCallsFail
        # A series begins with its first failure, which `increase` does not see.
        expr: |
          sum by (instance, code) (
            increase(riffle_calls_total{code=~"DATA_LOSS|INTERNAL"}[10m]) > 0
            or (riffle_calls_total{code=~"DATA_LOSS|INTERNAL"} unless riffle_calls_total offset 10m)
          )
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} ended a call with {{ $labels.code }}. Its log names the cause."

      - alert: RiffleStateStoreFails
        expr: increase(riffle_state_failures_total[5m]) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot use the state store. Streams go on, but commits may fail."

      - alert: RiffleStorageRetries
        expr: rate(riffle_storage_retries_total[5m]) > 0.05 * rate(riffle_storage_requests_total[5m])
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} repeats more than 5% of its requests to storage."

      - alert: RiffleCacheFull
        expr: avg_over_time(riffle_block_cache_full[15m]) > 0.5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has no room for blocks. Raise --memory or --disk, or add a replica."

      - alert: RiffleNearConsumerLimit
        expr: riffle_consumers > 0.9 * riffle_consumers_limit
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} will soon refuse streams. Raise --max-consumers."
