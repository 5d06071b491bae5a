# Prometheus rules. The first holds for one installation: add its labels if there are several.
# A server in shadow mode schedules nothing, so the rules on jobs and budgets leave its figures out.
groups:
  - name: giveway
    rules:
      - alert: GivewayHasNoLeader
        # Shadow mode needs no leader, unless there has been one in the last day.
        expr: >-
          absent(giveway_leader == 1)
          unless on () (giveway_shadow == 1 unless on () max_over_time(giveway_leader[1d]) == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No server is scheduling, so no waiting job starts."}
      - alert: GivewayCriticalJobWaits
        expr: giveway_longest_wait_seconds{tier="critical"} > 900 unless on (job, instance) giveway_shadow == 1
        labels: {severity: critical}
        annotations: {summary: "A critical job of team {{ $labels.team }} has waited for over 15 min. Ask 'giveway why'."}
      - alert: GivewayPartIsFailing
        expr: giveway_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.part }} has a problem, which 'giveway status' names."}
      - alert: GivewayPolicyIsRefused
        expr: giveway_policy_refused == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The changed policy was refused, and the old one is in force. 'giveway status' says why."}
      - alert: GivewayGpuHasFailed
        expr: giveway_failed_gpus > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A GPU has failed on node {{ $labels.node }}."}
      - alert: GivewayDeviceIsAllocatedTwice
        expr: giveway_devices_allocated_twice > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Two schedulers have allocated the same device. 'giveway status' names the claims."}
      - alert: GivewayMigLayoutIsBroken
        expr: giveway_mig_changing_nodes{step="broken"} > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A change of MIG layout has failed, and so has going back. 'giveway status' names the node."}
      - alert: GivewayGpusIdleWhileJobsWait
        expr: >-
          sum(giveway_idle_gpus unless on (job, instance) giveway_shadow == 1) > 0
          and sum(giveway_waiting_gpus unless on (job, instance) giveway_shadow == 1) > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} GPUs are held and idle while jobs wait."}
      - alert: GivewayReclaimsMany
        expr: sum(increase(giveway_decisions_total{action="notice", reason="reclaimed"}[1h])) >= 9
        labels: {severity: warning}
        annotations: {summary: "Reclaims are near the default cap. Check that the exporter's zeros are real."}
      - alert: GivewayBudgetNearlySpent
        expr: giveway_budget_used_ratio >= 0.8 unless on (job, instance) giveway_shadow == 1
        labels: {severity: info}
        annotations: {summary: "Team {{ $labels.team }} has used {{ $value | humanizePercentage }} of its budget."}
      - alert: GivewayJobIsInTheWay
        expr: giveway_jobs_in_the_way > 0 unless on (job, instance) giveway_shadow == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A job that will not be stopped is on GPUs set aside for {{ $labels.kind }}. 'giveway status' names it."}
