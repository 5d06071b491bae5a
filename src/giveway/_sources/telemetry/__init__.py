"""This package reads how busy GPUs are from dcgm-exporter, directly or through Prometheus.

`prometheus` and `snapshots` fill in a Telemetry, which `series` defines. `attribution` then works
out which pod's use each series shows, and `slurm_jobs` which Slurm job's.
"""
