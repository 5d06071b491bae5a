"""This package reads what was saved from sacct, squeue, sinfo and scontrol, and slurm.conf."""
