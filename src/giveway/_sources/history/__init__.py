"""Readers of past jobs, and of the nodes that they ran on."""
