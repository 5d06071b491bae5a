"""How busy GPUs are, from dcgm-exporter, directly or through Prometheus."""
