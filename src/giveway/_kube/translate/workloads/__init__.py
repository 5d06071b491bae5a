"""What a pod is part of. Each kind of workload has one small adapter."""
