teams:
  lab: {guarantee: 8}
preemption:
  min_runtime: 4h  # Spare the experiments a restart.
