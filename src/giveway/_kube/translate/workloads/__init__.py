"""These modules find the workload that a pod is part of, such as a Job or a RayCluster.

Each kind of workload has one adapter: a module with its operator's structs, and a function `adapt`
that returns a Workload for a pod of that kind, and None for any other. `find` tries them in turn.
"""
