# Prometheus alert rules, for a scrape job named "warren".
groups:
  - name: warren
    rules:
      - alert: WarrenProxyDown
        expr: up{job="warren"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: WarrenNotServing
        expr: warren_service{state="not served"} == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve clients. `warren status` says why."

      # A drained node is expected to be switched off.
      - alert: WarrenNodeOut
        expr: warren_node_state{state="up"} == 0 unless ignoring (state) (warren_node_draining == 1 or warren_node_state{state="blocked"} == 1)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} is down or cannot join, and its messages wait for it."

      - alert: WarrenBrokerOut
        expr: warren_node_brokers_out > 0 and warren_node_majority == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A broker of node {{ $labels.node }} is down or cut off. `warren status` names it."

      - alert: WarrenMajorityLost
        expr: warren_node_majority == 0 unless warren_node_draining == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Node {{ $labels.node }} has lost most of its brokers, so its quorum queues have stopped."

      - alert: WarrenLoginRefused
        expr: warren_node_login_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} refuses Warren's own login. Correct its password or permissions."

      - alert: WarrenPeersUnheard
        expr: warren_node_peers_unheard == 1 unless warren_node_login_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Proxies cannot hear each other through node {{ $labels.node }}. `warren status` says why."

      - alert: WarrenDrainUnfinished
        expr: warren_node_state{state="down"} == 1 and ignoring (state) (warren_node_draining == 1 and warren_node_messages > 0)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} went down before its drain had finished, and its messages wait for it."

      - alert: WarrenNodeBlocked
        expr: warren_node_state{state="blocked"} == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A memory or disk alarm on node {{ $labels.node }} blocks its publishers."

      - alert: WarrenNodeDrifted
        expr: warren_node_drifted == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} differs from the home. `warren status` lists how."

      - alert: WarrenProxiesDisagree
        expr: count by (job) (max by (job, node) (warren_node_home) == 1) > 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The proxies have different homes. The network between them and the nodes may be split.

      - alert: WarrenSlowConfirms
        expr: histogram_quantile(0.99, rate(warren_confirm_seconds_bucket[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The slowest confirms on {{ $labels.instance }} take over a second."

      - alert: WarrenPublishesAbandoned
        expr: increase(warren_abandoned_publishes_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gave up unconfirmed publishes: a node refused them, or none came back."

      - alert: WarrenConnectionsRefused
        expr: increase(warren_connections_refused_total{cause=~"limit|rate"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns connections away ({{ $labels.cause }})."

      - alert: WarrenBusy
        expr: rate(warren_process_busy_seconds_total[5m]) / warren_processes > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no idle time left. Raise workers, or add a proxy."

      - alert: WarrenInternalError
        expr: increase(warren_broken_invariants_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} closed a client over a bug of its own. Please report its log."

      - alert: WarrenLoopFailing
        expr: warren_loop_failing > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.loop }} loop on {{ $labels.instance }} keeps failing. /healthz says why."

      # The last tenth of its life, whether that is an hour or a year.
      - alert: WarrenCertificateExpiring
        expr: warren_certificate_expiry_time_seconds - time() < (warren_certificate_expiry_time_seconds - warren_certificate_start_time_seconds) / 10
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.use }} on {{ $labels.instance }} is about to expire."

      - alert: WarrenCertificateFailing
        expr: warren_certificate_failing == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.use }} on {{ $labels.instance }} cannot be reloaded or renewed."
