"""The driver for Kubernetes: bindings and evictions."""
