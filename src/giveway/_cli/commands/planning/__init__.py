"""These commands study a cluster or a policy, and change nothing."""
