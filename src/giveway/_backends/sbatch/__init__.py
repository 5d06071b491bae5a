"""This package turns a batch script that was written for Slurm's sbatch into a JobSpec.

Start with `job`. The folder `bin` has the `srun` that such a job finds on its PATH.
"""
