# Each alert is quiet while all is well, and fires once its fault has lasted.
rule_files: [alerts.yaml]
evaluation_interval: 5s
tests:
  - interval: 1m
    input_series:
      - {series: 'serval_build_info{instance="a"}', values: 1x10 stale}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalGatewayAbsent"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalGatewayAbsent", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_build_info{instance="a"}', values: 1x40}
      - {series: 'serval_upstream_in_sync{instance="a", syncer="felix"}', values: 1x10 0x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalGatewayStale"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalGatewayStale", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_beacon_overdue{instance="a"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalBeaconOverdue"}', exp_samples: []}
      - eval_time: 15m
        expr: count(ALERTS{alertname="ServalBeaconOverdue", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_beacon_timestamp_seconds{instance="a"}', values: 0+60x10 600x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalBeaconOverdue"}', exp_samples: []}
      - eval_time: 15m
        expr: count(ALERTS{alertname="ServalBeaconOverdue", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_older_views_taken_total{instance="a"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalOlderPolicyTaken"}', exp_samples: []}
      - eval_time: 15m
        expr: count(ALERTS{alertname="ServalOlderPolicyTaken", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_large_deletions_total{instance="a"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalLargeDeletion"}', exp_samples: []}
      - eval_time: 15m
        expr: count(ALERTS{alertname="ServalLargeDeletion", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_store_digest{instance="a", syncer="felix"}', values: 7x40}
      - {series: 'serval_store_digest{instance="b", syncer="felix"}', values: 7x10 8x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalReplicasDisagree"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalReplicasDisagree", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_streams{instance="a", syncer="felix"}', values: 95x10 80x30}
      - {series: 'serval_controller_hosts{instance="c"}', values: 100x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalHostsMissing"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalHostsMissing", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_streams_closed_total{instance="a", reason="old_client"}', values: 3x10 4+5x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalOldFelixRefused"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalOldFelixRefused", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_requests_total{route="api", status="200"}', values: 0+100x40}
      - {series: 'serval_requests_total{route="api", status="503"}', values: 0+1x10 20+20x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalRequestsFailing"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalRequestsFailing", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_account_watch_up{instance="a"}', values: 1x10 0x30}
      - {series: 'serval_reviews_total{instance="a", kind="token"}', values: 1x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalRevocationDelayed"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalRevocationDelayed", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_connections{instance="a"}', values: 85x10 95x30}
      - {series: 'serval_connection_limit{instance="a"}', values: 100x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalConnectionsNearLimit"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalConnectionsNearLimit", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_certificate_expiry_timestamp_seconds{instance="a", certificate="serving"}', values: 1210500x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalCertificateExpiring"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalCertificateExpiring", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_controller_degraded{instance="c"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalControllerDegraded"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalControllerDegraded", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_memory_refusals_total{instance="a", share="logs"}', values: 0x10 1+5x30}
      - {series: 'serval_memory_refusals_total{instance="a", share="keepalive"}', values: 0+5x41}
      - {series: 'serval_outage_admissions_total{instance="a"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalHostsAdmittedUnreviewed"}', exp_samples: []}
      - eval_time: 12m
        expr: count(ALERTS{alertname="ServalHostsAdmittedUnreviewed", alertstate="firing"})
        exp_samples: [{value: 1}]
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalMemoryBudgetReached"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalMemoryBudgetReached", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_controller_leader{instance="c"}', values: 1x10 0x30}
      - {series: 'serval_controller_leader{instance="d"}', values: 0x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalControllerHasNoLeader"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalControllerHasNoLeader", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_agent_staleness_seconds{instance="h", syncer="felix"}', values: 5x10 65+60x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalAgentStale"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalAgentStale", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_agent_refused{instance="h"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalAgentRefused"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalAgentRefused", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_controller_discarded_objects{kind="", name=""}', values: 0x30 3x10}
      - {series: 'serval_controller_discarded_objects{kind="GlobalNetworkPolicy", name="db"}', values: _x10 1x10 stale}
    promql_expr_test:
      - {eval_time: 5m, expr: 'ALERTS{alertname="ServalObjectDiscarded"}', exp_samples: []}
      - eval_time: 12m
        expr: count by (name) (ALERTS{alertname="ServalObjectDiscarded", alertstate="firing"})
        exp_samples: [{labels: '{name="db"}', value: 1}]
      - {eval_time: 25m, expr: 'ALERTS{alertname="ServalObjectDiscarded"}', exp_samples: []}
    alert_rule_test:
      - eval_time: 12m
        alertname: ServalObjectDiscarded
        exp_alerts:
          - exp_labels: {severity: warning, kind: GlobalNetworkPolicy, name: db}
            exp_annotations:
              description: Typha discards GlobalNetworkPolicy db as invalid. Mend or delete what `servalctl status` names.
      - eval_time: 35m
        alertname: ServalObjectDiscarded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              description: Typha discards 3 further objects as invalid. Mend or delete what `servalctl status` names.
  - interval: 1m
    input_series:
      - {series: 'serval_agent_log_records_lost_total{instance="h"}', values: 0x10 40x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalAgentLosesLogs"}', exp_samples: []}
      - eval_time: 15m
        expr: count(ALERTS{alertname="ServalAgentLosesLogs", alertstate="firing"})
        exp_samples: [{value: 1}]
  # A host that boots is open until Felix has written its rules.
  - interval: 5s
    input_series:
      - {series: 'serval_hosts_opened{instance="a"}', values: 0x10 1 0x10 2x30}
    promql_expr_test:
      - {eval_time: 70s, expr: 'ALERTS{alertname="ServalHostOpened"}', exp_samples: []}
      - eval_time: 140s
        expr: count(ALERTS{alertname="ServalHostOpened", alertstate="firing"})
        exp_samples: [{value: 1}]
  # The alert does not wait, and adds up the replicas.
  - interval: 5s
    input_series:
      - {series: 'serval_hosts_newly_denying{instance="a", policy="(unknown)"}', values: 0x40}
      - {series: 'serval_hosts_newly_denying{instance="a", policy="default.db"}', values: _x10 2x9 stale}
      - {series: 'serval_hosts_newly_denying{instance="b", policy="default.db"}', values: _x10 1x9 stale}
    promql_expr_test:
      - {eval_time: 45s, expr: 'ALERTS{alertname="ServalConnectionsNewlyDenied"}', exp_samples: []}
      - eval_time: 50s
        expr: count(ALERTS{alertname="ServalConnectionsNewlyDenied", alertstate="firing"})
        exp_samples: [{value: 1}]
      - {eval_time: 110s, expr: 'ALERTS{alertname="ServalConnectionsNewlyDenied"}', exp_samples: []}
    alert_rule_test:
      - eval_time: 50s
        alertname: ServalConnectionsNewlyDenied
        exp_alerts:
          - exp_labels: {severity: warning, policy: default.db}
            exp_annotations:
              description: >-
                3 hosts deny connections that used to succeed, by default.db. `servalctl hosts --state NewlyDenying`
                names the hosts, and `servalctl flows` shows the connections.
  # Felix is down for 5 s when it restarts, which is no cause for an alert.
  - interval: 5s
    input_series:
      - {series: 'serval_host_faults{instance="a", fault="FelixDown"}', values: 0x20 1 0x60}
      - {series: 'serval_host_faults{instance="a", fault="InterfaceMissing"}', values: 0x20 3x60}
      - {series: 'serval_agent_faults{instance="h", fault="InterfaceMissing"}', values: 0x20 1x60}
    promql_expr_test:
      - {eval_time: 100s, expr: 'ALERTS{alertname=~"Serval.*NotEnforcing"}', exp_samples: []}
      - eval_time: 125s
        expr: count by (fault) (ALERTS{alertname="ServalHostsNotEnforcing", alertstate="firing"})
        exp_samples: [{labels: '{fault="InterfaceMissing"}', value: 1}]
      - eval_time: 125s
        expr: count by (fault) (ALERTS{alertname="ServalAgentNotEnforcing", alertstate="firing"})
        exp_samples: [{labels: '{fault="InterfaceMissing"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_agent_stored_copy_failing{instance="h"}', values: 0x10 1x30}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname="ServalAgentCopyIsOld"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalAgentCopyIsOld", alertstate="firing"})
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'serval_streams_closed_total{instance="a", reason="wrong_name"}', values: 0x10 2+2x30}
      - {series: 'serval_scope_fallbacks{instance="a", reason="unknown_field"}', values: 0x10 1x30}
      - {series: 'serval_scope_fallbacks{instance="a", reason="unknown_key"}', values: 0x40}
    promql_expr_test:
      - {eval_time: 10m, expr: 'ALERTS{alertname=~"ServalHostsRefusedByName|ServalScopeWidened"}', exp_samples: []}
      - eval_time: 40m
        expr: count(ALERTS{alertname="ServalHostsRefusedByName", alertstate="firing"})
        exp_samples: [{value: 1}]
      - eval_time: 40m
        expr: count by (reason) (ALERTS{alertname="ServalScopeWidened", alertstate="firing"})
        exp_samples: [{labels: '{reason="unknown_field"}', value: 1}]
