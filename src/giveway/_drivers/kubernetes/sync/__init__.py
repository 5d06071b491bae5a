"""These modules turn the cluster's pods and nodes into events for the engine."""
