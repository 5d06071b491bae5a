# The policy under which the state folder was made.
tiers:
  critical: {protected: true, teams: [fraud]}
  standard: {default_time_limit: 1d}
  experiment: {}
  notebook: {share: 0.25}
teams:
  fraud: {guarantee: 2, protected: 4}
  research: {guarantee: 2}
  vision: {parent: research, guarantee: 1}
preemption: {grace: 1m, min_runtime: 0}
prices: {default: 2.90}
currency: EUR
