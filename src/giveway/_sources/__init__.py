"""Read-only readers of the outside world."""
