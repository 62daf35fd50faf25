# Prometheus rules for Floodmark's vital signs. docs/metrics.md describes the metrics.
# The thresholds suit a stream with rows every second. Raise them for one that is sparser.
groups:
  - name: floodmark
    rules:
      - record: floodmark:input_rows:rate5m
        expr: rate(floodmark_input_rows_total[5m])

      - alert: FloodmarkWatermarkStalled
        expr: changes(floodmark_watermark_timestamp_seconds[5m]) == 0 and rate(floodmark_input_rows_total[5m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The watermark of {{ $labels.stream }} stands still while rows arrive
          description: floodmark_held_by names the partition that holds it. Run floodmark doctor on the log.

      - alert: FloodmarkNoWatermark
        expr: rate(floodmark_input_rows_total[5m]) > 0 unless floodmark_watermark_timestamp_seconds
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} has rows but no watermark"
          description: A known partition has sent nothing, or the strategy is never().

      - alert: FloodmarkWatermarkLags
        expr: floodmark_watermark_lag_seconds - floodmark_watermark_delay_seconds > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The watermark of {{ $labels.stream }} is {{ $value | humanizeDuration }} later than its delay allows

      - alert: FloodmarkWatermarkSlow
        expr: avg_over_time(floodmark_watermark_rate_ratio[5m]) < 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The watermark of {{ $labels.stream }} is falling behind the clock

      - alert: FloodmarkLosesRows
        expr: >
          sum without (fate) (rate(floodmark_rows_total{fate="late"}[5m]))
          / sum without (fate) (rate(floodmark_rows_total{fate!="filtered"}[5m])) > 0.001
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} drops {{ $value | humanizePercentage }} of its rows as late"

      - alert: FloodmarkPartitionsSpread
        expr: floodmark_partition_spread_seconds > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The partitions of {{ $labels.stream }} are {{ $value | humanizeDuration }} apart

      - alert: FloodmarkStateGrows
        expr: floodmark_state_bytes > 2 * floodmark_state_bytes offset 1h and floodmark_state_bytes > 2 ^ 30
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The state of {{ $labels.stream }} has doubled in an hour

      - alert: FloodmarkInputStopped
        expr: rate(floodmark_input_rows_total[5m]) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} has read no row for ten minutes"
          description: With no lag, the producers have stopped or the brokers are away. With lag, look for an open transaction.

      - alert: FloodmarkConsumerLags
        # The lag is over a minute of input, and has not shrunk in ten minutes.
        expr: >
          sum without (partition) (floodmark_consumer_lag_messages)
            > 60 * sum without (side) (rate(floodmark_input_rows_total[5m]))
          and sum without (partition) (delta(floodmark_consumer_lag_messages[10m])) >= 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} is {{ $value | humanize }} offsets behind its topic, and is not catching up"

      - alert: FloodmarkSinkHoldsTheRun
        expr: floodmark_sink_waiting_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} has waited {{ $value | humanizeDuration }} for the sink of {{ $labels.table }}"
