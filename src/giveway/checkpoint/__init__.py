"""What a training script imports, to give way without losing its progress.

This needs the standard library alone. `pytorch`, `lightning`, `transformers` and `deepspeed`
each import their framework.
"""

from giveway.checkpoint.folders import Checkpoint, Checkpoints
from giveway.checkpoint.notice import give_way, has_notice
from giveway.checkpoint.trouble import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "Checkpoints", "give_way", "has_notice"]
