"""This package finds the waste that is peculiar to Slurm: among free GPUs now, and in past runs."""
