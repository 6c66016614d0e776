groups:
  - name: extip
    rules:
      - alert: ExtipAgentDown
        expr: up{job="extip"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The extip agent on {{ $labels.node }} does not answer; its addresses will move when they expire."
      - alert: ExtipAddressUnserved
        # Each node counts every claimed address once. The alert waits longer than a holder keeps addresses without its agent.
        # Addresses that every node holds hide others from that count, so refusals are also counted by themselves.
        expr: >-
          max(sum by (node) (extip_addresses{state!~"NodeAddress|NotProxied"}))
          - sum(extip_addresses{state=~"Held|Offered|Duplicate"}) > 0
          or max(sum by (node) (extip_addresses{state=~"Gateway|ApiServer|Reserved|NotAllowed|NoEligibleNode"})) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Addresses that no node serves: {{ $value }}. Run extip status."
      - alert: ExtipBindFailing
        expr: extip_addresses{state=~"BindFailed|TooMany"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot bind addresses ({{ $labels.state }}). Run extip doctor there."
      - alert: ExtipNotForwarding
        expr: extip_forwarding == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} does not forward Services' traffic. Check kube-proxy, or what replaces it, there."
      - alert: ExtipAddressDuplicate
        expr: extip_addresses{state="Duplicate"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} holds addresses that another node holds too. Run extip status."
      - alert: ExtipAddressConflict
        expr: increase(extip_conflicts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} hears another machine answer for a Service's address. The Events name its MAC."
      - alert: ExtipFailoversRepeating
        # One failure moves many addresses at once, so this counts the minutes that had a move.
        expr: count_over_time((sum(increase(extip_moves_total{cause=~"NodeLost|AgentLost"}[2m])) > 0)[30m:1m]) > 8
        labels: {severity: warning}
        annotations:
          summary: "Addresses keep failing over. Check the link, or raise --failover-time."
      - alert: ExtipWatchStale
        expr: max by (node) (extip_watch_age_seconds) > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} no longer hears from the API server, and serves what it last knew."
      - alert: ExtipAgentNotReady
        # An agent that has never reached the API server has no watch whose age could grow.
        expr: extip_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has not read the cluster, and takes no address. Its log says why."
      - alert: ExtipNoLeader
        expr: sum(extip_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No agent leads, so new LoadBalancer Services get no address."
      - alert: ExtipPoolExhausted
        expr: max by (pool) (extip_pool_addresses{state="free"}) == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "The pool {{ $labels.pool }} has no free address."
      - alert: ExtipWebhooksDropped
        expr: sum(increase(extip_webhooks_total{result="dropped"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Webhooks were given up on, so their receiver is out of date."
