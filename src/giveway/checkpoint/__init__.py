"""What a training script imports, to give way without losing its progress.

This needs the standard library alone. `pytorch`, `lightning`, `transformers` and `deepspeed`
each import their framework.
"""

from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._folders import Checkpoint, Checkpoints
from giveway.checkpoint._notice import give_way, has_notice

__all__ = ["Checkpoint", "CheckpointError", "Checkpoints", "give_way", "has_notice"]
