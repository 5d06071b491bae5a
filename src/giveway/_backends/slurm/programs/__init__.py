"""This package has the programs that Slurm runs for a job, on its nodes."""
