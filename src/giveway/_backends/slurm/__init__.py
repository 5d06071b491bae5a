"""This package is the backend for Slurm. It needs no Giveway server, only Slurm's own commands.

Start with `backend`. `runner`, `node` and `hook` are the programs that run inside a job.
"""
