"""This package is the backend for Slurm. It needs no Giveway server, only Slurm's own commands.

Start with `backend`. `programs` has what runs inside a job.
"""
