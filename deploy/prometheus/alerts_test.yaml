# promtool test rules alerts_test.yaml
# Each alert is silent at the first time, and fires at the second. A series has one value a minute.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="riffle", instance="a"}', values: 1+0x10 0+0x20}
      - {series: 'up{job="riffle", instance="b"}', values: 1+0x20 0+0x10}
    alert_rule_test:
      - {alertname: RiffleDown, eval_time: 20m}
      - alertname: RiffleDown
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No replica answers. Streams fail when their patience runs out.

  - interval: 1m
    input_series:
      - {series: 'up{job="riffle", instance="a"}', values: 1+0x10 0+0x20}
      - {series: 'up{job="riffle", instance="b"}', values: 1+0x20 0+0x10}
    alert_rule_test:
      - {alertname: RiffleReplicaDown, eval_time: 14m}
      - alertname: RiffleReplicaDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: ticket, job: riffle, instance: a}
            exp_annotations:
              summary: a does not answer. The other replicas do its work.

  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="riffle", instance="a"}', values: 1+0x9 2+0x4 3+0x4 4+0x4}
    alert_rule_test:
      - {alertname: RiffleReplicaRestarting, eval_time: 18m}
      - alertname: RiffleReplicaRestarting
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: ticket, job: riffle, instance: a}
            exp_annotations:
              summary: a keeps restarting. Check that its memory limit is well above --memory.

  - interval: 1m
    input_series:
      - {series: 'riffle_job_wait_ratio{instance="a", recipe="mix", job_name="run", split="train"}', values: 0.01+0x20 0.25+0x20}
      - {series: 'riffle_job_wait_ratio{instance="b", recipe="mix", job_name="run", split="train"}', values: 0.01+0x40}
      - {series: 'riffle_job_wait_ratio{instance="a", recipe="mix", job_name="eval", split="test"}', values: 0.9+0x40}
    alert_rule_test:
      - {alertname: RiffleTrainingWaitsForData, eval_time: 25m}
      - alertname: RiffleTrainingWaitsForData
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page, recipe: mix, job_name: run}
            exp_annotations:
              summary: run waits for data 25% of the time.

  - interval: 1m
    input_series:
      - {series: 'riffle_calls_total{instance="a", method="Read", code="UNAUTHENTICATED"}', values: 0+5x20}
      - {series: 'riffle_calls_total{instance="a", method="Read", code="DATA_LOSS"}', values: _x11 1+0x19 2+0x5}
    alert_rule_test:
      - {alertname: RiffleCallsFail, eval_time: 10m}
      - alertname: RiffleCallsFail
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: page, instance: a, code: DATA_LOSS}
            exp_annotations:
              summary: a ended a call with DATA_LOSS. Its log names the cause.
      - {alertname: RiffleCallsFail, eval_time: 25m}
      - alertname: RiffleCallsFail
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: page, instance: a, code: DATA_LOSS}
            exp_annotations:
              summary: a ended a call with DATA_LOSS. Its log names the cause.

  - interval: 1m
    input_series:
      - {series: 'riffle_state_failures_total{instance="a"}', values: 0 1+0x19 2+1x20}
    alert_rule_test:
      - {alertname: RiffleStateStoreFails, eval_time: 15m}
      - alertname: RiffleStateStoreFails
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: a cannot use the state store. Streams go on, but commits may fail.

  - interval: 1m
    input_series:
      - {series: 'riffle_storage_requests_total{instance="a"}', values: 0+100x45}
      - {series: 'riffle_storage_retries_total{instance="a"}', values: 0+1x20 40+20x24}
    alert_rule_test:
      - {alertname: RiffleStorageRetries, eval_time: 20m}
      - alertname: RiffleStorageRetries
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: a repeats more than 5% of its requests to storage.

  - interval: 1m
    input_series:
      - {series: 'riffle_block_cache_full{instance="a"}', values: 0+0x5 1 1 0+0x12 1+0x25}
    alert_rule_test:
      - {alertname: RiffleCacheFull, eval_time: 20m}
      - alertname: RiffleCacheFull
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: a has no room for blocks. Raise --memory or --disk, or add a replica.

  - interval: 1m
    input_series:
      - {series: 'riffle_consumers{instance="a"}', values: 4096+0x10 8000+0x10}
      - {series: 'riffle_consumers_limit{instance="a"}', values: 8192+0x21}
    alert_rule_test:
      - {alertname: RiffleNearConsumerLimit, eval_time: 10m}
      - alertname: RiffleNearConsumerLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: a will soon refuse streams. Raise --max-consumers.
