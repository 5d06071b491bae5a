"""This package is the driver for Kubernetes, where Giveway runs as a second scheduler.

`server` starts a replica, and `leader` puts the parts together for as long as it has the lease.
`sync` turns pods and nodes into events, and writes each decision into the pods' records. `driver`
connects that to the live loop, and `execute` then binds and evicts. `status`, `metering` and
`checkpoints` work beside them, and `declared` adds Team and Reservation objects to the policy.
`shadow` takes the place of `leader` when nothing may be written.
"""
