"""This package describes the machine: its GPUs, its users, and others' use of the GPUs."""
