"""Readers of what Slurm's commands print."""
