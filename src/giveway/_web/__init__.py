"""What a browser or Prometheus is served."""
