"""These modules build a Fleet from a cluster, from this machine, or from telemetry alone."""
