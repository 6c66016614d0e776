# For promtool: each alert stays quiet on what is normal, and fires on what is not.
rule_files: [../../daemonset/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="extip",node="n1"}', values: 1 0 1 1 0+0x9}
      - {series: 'up{job="other",node="n2"}', values: 0+0x13}
    alert_rule_test:
      - {alertname: ExtipAgentDown, eval_time: 3m}
      - alertname: ExtipAgentDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: extip, node: n1}
            exp_annotations: {summary: "The extip agent on n1 does not answer; its addresses will move when they expire."}

  - interval: 1m
    input_series:
      - {series: 'extip_addresses{node="n1",state="Held"}', values: 2+0x30}
      - {series: 'extip_addresses{node="n1",state="NodeAddress"}', values: 1+0x30}
      - {series: 'extip_addresses{node="n1",state="InUse"}', values: 0+0x14 1+0x15}
      - {series: 'extip_addresses{node="n3",state="Drained"}', values: 2+0x14 3+0x15}
      - {series: 'extip_addresses{node="n2",state="BindFailed"}', values: 0+0x9 2+0x10}
    alert_rule_test:
      - {alertname: ExtipAddressUnserved, eval_time: 14m}
      - alertname: ExtipAddressUnserved
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Addresses that no node serves: 1. Run extip status."}
      - {alertname: ExtipBindFailing, eval_time: 12m}
      - alertname: ExtipBindFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: n2, state: BindFailed}
            exp_annotations: {summary: "n2 cannot bind addresses (BindFailed). Run extip doctor there."}

  - interval: 1m
    input_series:
      - {series: 'extip_addresses{node="n1",state="Held"}', values: 4+0x20}
      - {series: 'extip_addresses{node="n2",state="Held"}', values: 4+0x20}
      - {series: 'extip_addresses{node="n1",state="NotAllowed"}', values: 2+0x20}
      - {series: 'extip_addresses{node="n2",state="NotAllowed"}', values: 2+0x20}
    alert_rule_test:
      - alertname: ExtipAddressUnserved
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Addresses that no node serves: 2. Run extip status."}

  - interval: 1m
    input_series:
      - {series: 'extip_conflicts_total{node="n1"}', values: 3+0x4 4+0x20}
    alert_rule_test:
      - {alertname: ExtipAddressConflict, eval_time: 4m}
      - alertname: ExtipAddressConflict
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "n1 hears another machine answer for a Service's address. The Events name its MAC."}
      - {alertname: ExtipAddressConflict, eval_time: 20m}

  - interval: 1m
    input_series:
      - {series: 'extip_moves_total{node="n1",cause="NodeLost"}', values: 0 0 500+0x37 500+1x15}
      - {series: 'extip_moves_total{node="n1",cause="Drained"}', values: 0+5x55}
    alert_rule_test:
      - {alertname: ExtipFailoversRepeating, eval_time: 20m}
      - alertname: ExtipFailoversRepeating
        eval_time: 54m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Addresses keep failing over. Check the link, or raise --failover-time."}

  - interval: 1m
    input_series:
      - {series: 'extip_watch_age_seconds{node="n1",kind="Services"}', values: 55+0x5 55+60x10}
      - {series: 'extip_watch_age_seconds{node="n1",kind="Nodes"}', values: 55+0x5 55+60x10}
      - {series: 'extip_leader{node="n1"}', values: 1+0x5 0+0x10}
      - {series: 'extip_leader{node="n2"}', values: 0+0x16}
      - {series: 'extip_ready{node="n1"}', values: 0 0 1+0x14}
      - {series: 'extip_ready{node="n2"}', values: 0+0x16}
    alert_rule_test:
      - {alertname: ExtipAgentNotReady, eval_time: 4m}
      - alertname: ExtipAgentNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n2}
            exp_annotations: {summary: "n2 has not read the cluster, and takes no address. Its log says why."}
      - {alertname: ExtipWatchStale, eval_time: 6m}
      - alertname: ExtipWatchStale
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "n1 no longer hears from the API server, and serves what it last knew."}
      - {alertname: ExtipNoLeader, eval_time: 8m}
      - alertname: ExtipNoLeader
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No agent leads, so new LoadBalancer Services get no address."}

  - interval: 1m
    input_series:
      - {series: 'extip_pool_addresses{node="n1",pool="lan",state="free"}', values: 2 1 0+0x14}
      - {series: 'extip_pool_addresses{node="n1",pool="dmz",state="free"}', values: 9+0x16}
      - {series: 'extip_pool_addresses{node="n1",pool="dmz",state="used"}', values: 0+0x16}
      - {series: 'extip_webhooks_total{node="n1",result="failed"}', values: 0+1x16}
      - {series: 'extip_webhooks_total{node="n1",result="dropped"}', values: 0+0x9 1+0x6}
    alert_rule_test:
      - {alertname: ExtipPoolExhausted, eval_time: 5m}
      - alertname: ExtipPoolExhausted
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: info, pool: lan}
            exp_annotations: {summary: "The pool lan has no free address."}
      - {alertname: ExtipWebhooksDropped, eval_time: 9m}
      - alertname: ExtipWebhooksDropped
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Webhooks were given up on, so their receiver is out of date."}

  - interval: 1m
    input_series:
      - {series: 'extip_forwarding{node="n1"}', values: 1 0 1 1 0+0x9}
      - {series: 'extip_addresses{node="n1",state="Duplicate"}', values: 0 1 0 0 1+0x9}
    alert_rule_test:
      - {alertname: ExtipNotForwarding, eval_time: 3m}
      - alertname: ExtipNotForwarding
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "n1 does not forward Services' traffic. Check kube-proxy, or what replaces it, there."}
      - {alertname: ExtipAddressDuplicate, eval_time: 3m}
      - alertname: ExtipAddressDuplicate
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, state: Duplicate}
            exp_annotations: {summary: "n1 holds addresses that another node holds too. Run extip status."}
