"""What a training script imports, to give way without losing its progress."""

from giveway.checkpoint.folders import Checkpoint, CheckpointError, Checkpoints
from giveway.checkpoint.scheduler import give_way, has_notice

__all__ = ["Checkpoint", "CheckpointError", "Checkpoints", "give_way", "has_notice"]
