# Every key of this release.
tiers:
  critical:
    protected: true
    teams: [fraud]
    max_grace: 90s
    overrides_budgets: true
    priority_classes: [high]
    min_priority: 1000
  standard: {default_time_limit: 1-12:00:00, max_time_limit: 7d}
  experiment: {reclaim_idle: true}
  notebook: {share: 0.25}
default_tier: standard
team_defaults: {limit: 8, weight: 1.5, protected: 0, budget: {gpu_hours: 500, money: 900}, reclaim_idle: false}
teams:
  fraud: {guarantee: 2, limit: 4, protected: 4, groups: [fraud], namespaces: [fraud, risk]}
  research: {guarantee: 2, budget: {gpu_hours: 20000, money: 15000}, reclaim_idle: true}
  vision: {parent: research, guarantee: 1, lending_limit: 1, weight: 2, users: [user1, user2]}
  speech: {limit: {H100: 4, L4: 2}}
preemption:
  grace: 1m
  max_grace: 5m
  min_runtime: 45
  patience: 1h30m
  max_overtake: 4h
  save_time: 20s
  restart_time: 40s
  consolidate: false
fair_share: {half_life: 2d}
kubernetes:
  gang_timeout: 3m
  preempt_serving: true
  topology: {clique: example.com/clique, rack: example.com/rack, block: example.com/block}
idle:
  below: 3%
  after: 1h
  warning: 15m
  longest_snooze: 2d
  only_when_waiting: true
  most_per_hour: 5
  reclaim_protected: true
  reclaim_serving: true
retention: {output: 512M, jobs: 14d, decisions: 60d, ledger: 365d}
prices: {default: 2.90, H100: 4.10}
currency: EUR
