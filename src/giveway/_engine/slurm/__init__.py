"""This package models Slurm's scheduler, as the baseline `slurm` of a replay.

Its settings are those that `giveway export slurm` makes of a policy, and otherwise Slurm's
defaults. Each module names the part of Slurm's source that it follows. docs/evaluating/slurm.md
lists what the model leaves out, and whom that favours.
"""
