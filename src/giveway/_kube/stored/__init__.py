"""These modules define what the scheduler stores in a cluster, and commands read back."""
