"""This package lets a Slurm job hear notice and requeue itself, with no Giveway server."""
