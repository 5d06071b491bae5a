"""The driver for a trace: a simulated clock."""
