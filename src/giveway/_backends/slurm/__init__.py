"""This package is the backend for Slurm. It needs no Giveway server, only Slurm's own commands."""

from giveway._backends.slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
