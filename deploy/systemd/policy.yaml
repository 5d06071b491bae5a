# The policy of a shared machine. A change applies as soon as it is saved.
# Try one first with: giveway check FILE

# The kernel holds each job to its --memory and --cpus, and closes the GPUs that it was not given.
enforce_limits: true

preemption:
  # A job that cannot save is stopped only for a job of a higher tier.
  victims: saving-or-lower-tier
  # A victim that never saves, and does not look for notice, is stopped at once.
  skip_unused_grace: true

tiers:
  # Nobody may use this tier. To open it to a team, name the team here and give it a cap below.
  critical: {teams: []}
  # Without time limits, a job that cannot save could keep its GPUs for ever.
  standard: {default_time_limit: 1d, max_time_limit: 14d}
  experiment: {default_time_limit: 1d, max_time_limit: 14d}

# No team's jobs are protected until it is given a cap.
team_defaults: {protected: 0}

# What one user may run at once, in all teams together.
# user_defaults: {limit: 4, job_limit: 20}

# A user in no team is a team of their own, with no guarantee.
teams:
  # fraud: {groups: [fraud], guarantee: 4, protected: 4}
  # research: {groups: [research], guarantee: 4}
