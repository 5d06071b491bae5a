# Every key of this release, and none at its default.
tiers:
  critical:
    protected: true
    serve_past_cap: true
    teams: [fraud]
    max_grace: 90s
    overrides_budgets: true
    priority_classes: [high]
    min_priority: 1000
  standard: {default_time_limit: 1-12:00:00, max_time_limit: 7d}
  experiment: {reclaim_idle: true}
  notebook: {share: 0.25}
default_tier: experiment
team_defaults:
  limit: 8
  cpu_limit: 64
  memory_limit: 512G
  mig_limit: {1g.10gb: 14}
  weight: 1.5
  protected: 0
  budget: {gpu_hours: 500, money: 900}
  reclaim_idle: false
teams:
  fraud: {guarantee: 2, limit: 4, protected: 4, groups: [fraud], namespaces: [fraud, risk], queues: [risk/main]}
  research: {guarantee: 2, budget: {gpu_hours: 20000, money: 15000}, reclaim_idle: true, admins: [user3], admin_groups: [leads]}
  vision: {parent: research, guarantee: 1, lending_limit: 1, weight: 2, users: [user1, user2]}
  speech: {limit: {H100: 4, L4: 2}, cpu_limit: 1.5, memory_limit: 16G, mig_limit: {3g.40gb: 2}}
admins: [user4]
admin_groups: [ops]
user_defaults: {limit: 4, cpu_limit: 32, memory_limit: 128G, mig_limit: {1g.10gb: 7}, job_limit: 20}
users:
  user1: {limit: {H100: 8}, cpu_limit: 48, memory_limit: 256G, mig_limit: {1g.10gb: 3}, job_limit: 5}
reservations:
  class:
    team: vision
    gpus: {H100: 1}
    start: 2027-01-12 14:00
    time_zone: Europe/Berlin
    duration: 2h
    repeat: weekly
    until: 2027-06-30
    lend: false
  repair: {nodes: [n0, n1], cards: [0, 1], start: 2027-01-20T08:00:00Z, duration: 4h, lead_time: 2d, reason: new fans}
preemption:
  enabled: false
  victims: saving-or-lower-tier
  skip_unused_grace: true
  grace: 1m
  max_grace: 5m
  min_runtime: 45
  patience: 1h30m
  max_overtake: 4h
  head_start: 5m
  victim_order: borrowers-first
  guarantee_order: oldest-first
  overdue: before-fair-share
  save_time: 20s
  restart_time: 40s
  consolidate: false
fair_share: {half_life: 2d, over_time: false}
kubernetes:
  gang_timeout: 3m
  device_timeout: 4m
  preempt_serving: true
  require_requests: false
  spread_replicas: false
  vacate_cordoned: true
  topology: {clique: example.com/clique, rack: example.com/rack, block: example.com/block}
idle:
  below: 3%
  after: 1h
  warning: 15m
  longest_snooze: 2d
  only_when_waiting: true
  requeues: 2
  most_per_hour: 5
  reclaim_protected: true
  reclaim_serving: true
outside: {ignore_below: 2G, compute_only: true}
mig:
  automatic: true
  nodes: ["mig-*"]
  cards: [6, 7]
  after: 20m
  keep_for: 2h
  preempt: false
  at_once: 2
  timeout: 10m
  config_delay: 90s
enforce_limits: true
retention: {output: 512M, jobs: 14d, decisions: 60d, ledger: 365d}
prices: {default: 2.90, H100: 4.10}
currency: EUR
