"""This package reads what Slurm prints: jobs from sacct, and nodes from sinfo or scontrol."""
