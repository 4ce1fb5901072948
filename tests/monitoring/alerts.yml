# For `promtool test rules`. Each alert must fire for one program, and stay quiet for a healthy one.
rule_files: [../../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rsock_failovers_total{program="a", reason="unreliable"}', values: '_x50 1x20'}
      - {series: 'rsock_connections{program="a", reason="no_key"}', values: '3x70'}
      - {series: 'rsock_connections{program="b", reason="not_busy"}', values: '3x70'}
      - {series: 'rsock_bytes_total{program="a", path="tcp", reason="exposed"}', values: '0+1e9x70'}
      - {series: 'rsock_bytes_total{program="b", path="tcp", reason="not_busy"}', values: '0+1e9x70'}
      - {series: 'rsock_bytes_total{program="b", path="shm"}', values: '0+9e9x70'}
    alert_rule_test:
      - eval_time: 55m
        alertname: RsockRdmaPathFailing
        exp_alerts:
          - exp_labels: {severity: warning, program: a, reason: unreliable}
            exp_annotations: {summary: Connections of a have moved from RDMA to TCP (unreliable). Check the fabric.}
      - {eval_time: 68m, alertname: RsockRdmaPathFailing, exp_alerts: []}
      - eval_time: 55m
        alertname: RsockNeedsAttention
        exp_alerts:
          - exp_labels: {severity: warning, program: a, reason: no_key}
            exp_annotations: {summary: a is on TCP for the reason no_key. Run rsock doctor on that host.}
      - eval_time: 55m
        alertname: RsockMostlyOnTcp
        exp_alerts:
          - exp_labels: {severity: info, program: a}
            exp_annotations: {summary: Most bytes of a take TCP. rsock status --summary on that host says why.}
