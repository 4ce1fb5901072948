# Prometheus rules for the series of `rsock status --prometheus`. Adjust the thresholds to your traffic.
groups:
  - name: rsock
    rules:
      - alert: RsockRdmaPathFailing
        # A counter appears with its first event, which `increase` would miss.
        expr: increase(rsock_failovers_total[10m]) > 0 or (rsock_failovers_total unless rsock_failovers_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.program }} have moved from RDMA to TCP ({{ $labels.reason }}). Check the fabric."
      - alert: RsockNeedsAttention
        expr: rsock_connections{reason=~"no_key|failed_proof|bad_settings|control_blocked|path_mtu|out_of_memory|out_of_descriptors|no_thread"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.program }} is on TCP for the reason {{ $labels.reason }}. Run rsock doctor on that host."
      - alert: RsockMostlyOnTcp
        # The program moves over 10 MB/s on TCP, for reasons other than its settings, and that is most of its bytes.
        expr: |
          sum without (path, reason) (rate(rsock_bytes_total{path="tcp", reason!="settings"}[15m])) > 10e6
            and sum without (path, reason) (rate(rsock_bytes_total{path="tcp"}[15m]))
              > 0.5 * sum without (path, reason) (rate(rsock_bytes_total[15m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Most bytes of {{ $labels.program }} take TCP. rsock status --summary on that host says why."
