"""This module turns the model's types into status JSON, where drivers and backends both need to."""

from giveway._model.checkpoints import CheckpointStats
from giveway._model.job import Checkpointing
from giveway._protocol.status import CheckpointStatus


def checkpoint_status(checkpointing: Checkpointing, stats: CheckpointStats) -> CheckpointStatus:
    """Return how a job says that it saves, and how it has been seen to."""
    return {
        "checkpoint": str(checkpointing),
        "saved_at": stats.at,
        "save_seconds": stats.took,
        "at_notice": stats.at_notice if checkpointing.on_notice else None,
    }
