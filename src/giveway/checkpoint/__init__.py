"""A training script imports this package, to be preempted without losing its progress.

A script resumes from its latest checkpoint, polls for notice, and saves before it gives way:

    from giveway.checkpoint import Checkpoints, give_way, has_notice

    checkpoints = Checkpoints()
    last = checkpoints.latest()
    if last:
        load(last.folder)
    for step in range(last.step + 1 if last else 1, 1001):
        train_one_step()
        if has_notice():
            with checkpoints.save(step) as folder:
                save(folder)
            give_way()

Slurm gives notice too, to a job that sets GIVEWAY_SLURM_NOTICE=1. Elsewhere there is never one, so
the same script runs anywhere.

This package needs only the standard library. Its modules `pytorch`, `lightning`, `transformers`
and `deepspeed` do all of the above for their framework, on one rank or on many.
"""

from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._folders import Checkpoint, Checkpoints
from giveway.checkpoint._notice import give_way, has_notice

__all__ = ["Checkpoint", "CheckpointError", "Checkpoints", "give_way", "has_notice"]
