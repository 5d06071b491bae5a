"""These are the policies that the tests export."""

from pathlib import Path

EXAMPLE = (Path(__file__).parents[3] / "examples/policy.yaml").read_text()

EXACT = """
tiers:
  product: {teams: [research], max_time_limit: 36h}
  batch: {}
  scavenger: {max_time_limit: 90m}
default_tier: batch
teams:
  vision: {parent: research, limit: 2, weight: 3, users: [daemon, bin]}
  research: {limit: 3, cpu_limit: 12, memory_limit: 6G, weight: 2}
  speech: {parent: research, limit: 0, memory_limit: 1500M}
  teaching: {users: [nobody]}
reservations:
  class: {team: teaching, nodes: [n1], start: 2092-01-15T13:00:00Z, duration: 2h, lend: false}
  upgrade: {start: 2092-01-15T15:00:00+01:00, duration: 4h}
preemption: {grace: 45s, min_runtime: 90s}
fair_share: {half_life: 3d}
"""
"""Slurm has a setting for all that this states."""

WITHOUT_PREEMPTION = """
tiers:
  critical: {protected: false, teams: []}
teams:
  a.b-c_d: {}
preemption: {enabled: false}
"""

EVERY_KEY = """
tiers:
  serving:
    protected: true
    serve_past_cap: true
    teams: [fraud, outsiders]
    max_grace: 30s
    overrides_budgets: true
    priority_classes: [urgent]
    min_priority: 1000
  product: {default_time_limit: 1h, max_time_limit: 3601s, share: 0.5, reclaim_idle: true}
  scavenger: {}
default_tier: product
team_defaults:
  {limit: 3, cpu_limit: 7, memory_limit: 3G, mig_limit: {1g.10gb: 2}, weight: 4, protected: 1,
   budget: {gpu_hours: 10}, reclaim_idle: true}
teams:
  bank: {}
  fraud:
    parent: bank
    guarantee: 1
    limit: 2.5
    cpu_limit: 8
    memory_limit: 4G
    mig_limit: {1g.10gb: 3}
    lending_limit: 1
    weight: 1.5
    protected: 2
    budget: {money: 100}
    reclaim_idle: false
    users: [daemon]
    groups: [bin]
    namespaces: [fraud-prod]
    queues: [fraud-prod/main]
    admins: [daemon]
    admin_groups: [ops]
  search: {limit: {a100: 2}, protected: 0, users: [nobody, sys]}
admins: [ana]
admin_groups: [ops]
enforce_limits: true
user_defaults: {limit: 1, cpu_limit: 4, memory_limit: 1G, mig_limit: {1g.10gb: 1}, job_limit: 5}
users:
  nobody:
    {limit: {a100: 2}, cpu_limit: 6, memory_limit: 2G, mig_limit: {1g.10gb: 2}, job_limit: 9}
reservations:
  class:
    team: fraud
    gpus: 1
    nodes: [n1, n2]
    start: 2092-03-25 14:00
    time_zone: Europe/Berlin
    duration: 2h
    repeat: weekly
    until: 2092-04-01
    lend: false
    lead_time: 1d
    reason: a lab
  demo: {team: search, gpus: 2, start: 2092-01-10T09:00:00Z, duration: 1h}
  card: {nodes: [n1], cards: [0], start: 2092-01-11T09:00:00Z, duration: 1h}
  patching: {nodes: [n2], start: 2092-01-07T06:00:00Z, duration: 30m, repeat: weekdays}
preemption:
  {victims: saving-or-lower-tier, skip_unused_grace: true, grace: 1m, max_grace: 5m,
   min_runtime: 1m, patience: 1h, head_start: 1m, victim_order: borrowers-first,
   guarantee_order: oldest-first, overdue: before-fair-share, max_overtake: 1h, save_time: 5s,
   restart_time: 5s, consolidate: false}
fair_share: {half_life: 2d, over_time: false}
kubernetes:
  {device_timeout: 1m, gang_timeout: 1m, preempt_serving: true, require_requests: false,
   spread_replicas: false, topology: {rack: rack}, vacate_cordoned: true}
idle:
  {below: 2%, after: 1h, warning: 5m, longest_snooze: 1d, only_when_waiting: true,
   most_per_hour: 1, reclaim_protected: true, reclaim_serving: true, requeues: 7}
outside: {ignore_below: 2G, compute_only: true}
mig:
  {automatic: true, nodes: [n1], cards: [0], after: 1m, keep_for: 1m, preempt: false, at_once: 2,
   timeout: 1m, config_delay: 1m}
retention: {output: 1M, jobs: 1d, decisions: 1d, ledger: 40d}
prices: {default: 3}
currency: EUR
"""
"""This states every key but `preemption.enabled`, and none as its default."""
