"""This module holds what the last review of MIG layouts has left, for the engine's answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from giveway._engine.base.job_info import JobInfo
from giveway._engine.mig_plan import MigNode
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.reasons import Reason
from giveway._model.resources import Request

JobKind = tuple[str, int, Request]
"""A team, a tier and a request. Unlike a class of the queue, this outlasts the queue's remaking."""


def kind_of(job: JobInfo) -> JobKind:
    return job.spec.team, job.tier, job.spec.request


@dataclass(slots=True)
class MigView:
    """No decision depends on a MigView. The drivers store the records, and give them each time."""

    nodes: Sequence[MigNode] = ()
    changes: dict[str, MigChange] = field(default_factory=dict)
    """Each node's present or last change."""
    reasons: dict[JobKind, Reason] = field(default_factory=dict)
    """For the kinds of jobs that wait for a layout, how that stands."""
    outcomes: Counter[MigStep] = field(default_factory=Counter)
    """How many changes this engine has seen end in each way, or break."""
