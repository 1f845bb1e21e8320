# Prometheus rules. For the Prometheus operator, this is the spec of a PrometheusRule.
groups:
  - name: serval
    rules:
      - alert: ServalGatewayAbsent
        expr: absent(serval_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          description: >-
            No gateway is being scraped. Run `servalctl status`; in legacy mode, drop this rule.
      - alert: ServalGatewayStale
        expr: max by (instance) (serval_build_info) unless on (instance) serval_upstream_in_sync{syncer="felix"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          description: >-
            The replica is not in sync with Typha, so its hosts get no new policy. Its log says why.
      - alert: ServalBeaconOverdue
        expr: serval_beacon_overdue == 1 or time() - (serval_beacon_timestamp_seconds > 0) > 180
        for: 1m
        labels: {severity: warning}
        annotations:
          description: >-
            The replica gets no current beacon, so its policy may be old. If all replicas say so, check the controller
            and the API server. Otherwise this replica's Typha lags or has lost the API server.
      - alert: ServalOlderPolicyTaken
        expr: increase(serval_older_views_taken_total[15m]) > 0 or increase(serval_agent_older_views_taken_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          description: >-
            Policy that may be older was taken after 5 minutes of refusals. Unless etcd was restored, look for a Typha
            that has lost the API server.
      - alert: ServalLargeDeletion
        expr: increase(serval_large_deletions_total[15m]) > 0 or increase(serval_agent_large_deletions_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          description: >-
            A reconnect to Typha deleted over a quarter of the keys. Check that the cluster still has its policies.
      - alert: ServalReplicasDisagree
        expr: |
          count(count_values("digest", serval_store_digest{syncer="felix"})) > 1
          and max(changes(serval_store_digest{syncer="felix"}[2m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            Replicas hold different policy while nothing changes. Look for a Typha that has lost the API server.
      - alert: ServalHostsMissing
        expr: |
          (sum(serval_streams{syncer="felix"}) or 0 * count(serval_build_info)) < 0.9 * max(serval_controller_hosts)
        for: 15m
        labels: {severity: warning}
        annotations:
          description: >-
            Over a tenth of the HostEndpoints have no connection; `servalctl hosts` names them. Lower the share if
            hosts have several.
      - alert: ServalOldFelixRefused
        expr: sum(rate(serval_streams_closed_total{reason="old_client"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          description: >-
            Hosts are refused because their Felix is too old for this Typha. Upgrade it to Calico 3.32 or later.
      - alert: ServalHostsRefusedByName
        expr: sum(rate(serval_streams_closed_total{reason="wrong_name"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          description: >-
            Hosts get no policy, because they give another name than the one that they are enrolled under. The gateway's
            log has both names.
      - alert: ServalScopeWidened
        expr: max by (reason) (serval_scope_fallbacks) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          description: >-
            {{ $value }} keys make some hosts get more than they may need ({{ $labels.reason }}). Their firewalls are
            right. The gateway's log names the keys, and `servalctl hosts` the hosts.
      - alert: ServalRequestsFailing
        expr: |
          sum by (route) (rate(serval_requests_total{status=~"5.."}[5m]))
          / sum by (route) (rate(serval_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            Over 5% of requests fail. Check the API server, or for the route `logs` the log receiver.
      - alert: ServalRevocationDelayed
        expr: serval_account_watch_up == 0 and on (instance) serval_reviews_total
        for: 5m
        labels: {severity: warning}
        annotations:
          description: >-
            The replica cannot watch the hosts' accounts, so a revoked host may stay connected. Apply the install
            again.
      - alert: ServalConnectionsNearLimit
        expr: serval_connections / serval_connection_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            The replica will soon turn hosts away. Lower spec.scaling.hostsPerReplica, or raise maxReplicas.
      - alert: ServalMemoryBudgetReached
        expr: rate(serval_memory_refusals_total{share!="keepalive"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            The replica refuses requests because its share of memory for {{ $labels.share }} is full. Check that the log
            receiver and the API server answer. If they do, raise the gateway's memory limit.
      - alert: ServalHostsAdmittedUnreviewed
        expr: rate(serval_outage_admissions_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          description: >-
            The replica could not ask the API server about hosts that it knew, and let them in. Check the API server.
      - alert: ServalCertificateExpiring
        expr: serval_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            A certificate has under 14 days left. The controller renews its own at 30, so run `servalctl status`.
      - alert: ServalControllerDegraded
        expr: max(serval_controller_degraded) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            Something needs mending. `servalctl status` says what, and how.
      - alert: ServalControllerHasNoLeader
        expr: max(serval_controller_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          description: >-
            Nothing scales the gateway or renews its certificates. The controller's log says why it has no Lease.
      - alert: ServalObjectDiscarded
        expr: max by (kind, name) (serval_controller_discarded_objects) > 0
        labels: {severity: warning}
        annotations:
          description: >-
            Typha discards {{ if $labels.name }}{{ $labels.kind }} {{ $labels.name }}{{ else }}{{ $value }} further
            objects{{ end }} as invalid. Mend or delete what `servalctl status` names.
      - alert: ServalAgentStale
        expr: serval_agent_staleness_seconds{syncer="felix"} > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          description: >-
            The host enforces old policy. Run `serval-agent doctor` there.
      - alert: ServalAgentRefused
        expr: serval_agent_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          description: >-
            The gateway refuses the host, which was revoked or has lost its rights. Run `serval-agent doctor` there.
      - alert: ServalAgentCopyIsOld
        expr: serval_agent_stored_copy_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          description: >-
            The agent cannot write its stored copy, so a boot without the gateway would apply old policy.
            `serval-agent status` says why.
      - alert: ServalAgentLosesLogs
        expr: increase(serval_agent_log_records_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          description: >-
            The host has given up log records, which found no room or were refused. `serval-agent status` says why.
  # A host may be open, so these fire within 30 s where the scrape interval is 10 s or less.
  - name: serval-enforcement
    interval: 5s
    rules:
      - alert: ServalHostsNotEnforcing
        expr: sum by (fault) (serval_host_faults) > 0
        for: 10s
        labels: {severity: critical}
        annotations:
          description: >-
            {{ $value }} hosts report {{ $labels.fault }}. `servalctl hosts` names them, and `serval-agent doctor` says
            what to do on each.
      - alert: ServalHostOpened
        expr: sum(serval_hosts_opened) > 0
        for: 10s
        labels: {severity: critical}
        annotations:
          description: >-
            {{ $value }} hosts are more open than they were. `servalctl hosts --state Opened` names them, and what is
            uncovered on each.
      - alert: ServalConnectionsNewlyDenied
        expr: sum by (policy) (serval_hosts_newly_denying) > 0
        labels: {severity: warning}
        annotations:
          description: >-
            {{ $value }} hosts deny connections that used to succeed, by {{ $labels.policy }}. `servalctl hosts --state
            NewlyDenying` names the hosts, and `servalctl flows` shows the connections.
      - alert: ServalAgentNotEnforcing
        expr: serval_agent_faults == 1
        for: 10s
        labels: {severity: critical}
        annotations:
          description: >-
            The host reports {{ $labels.fault }}. Run `serval-agent doctor` there.
