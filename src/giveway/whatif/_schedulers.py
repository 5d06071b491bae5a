"""This module names the schedulers that a comparison shows, and describes each."""

from collections.abc import Mapping
from typing import Any

from giveway._engine import BaselineName

ACTUAL = "actual"
"""This name stands for what really happened."""
ONLY_POLICY = "giveway"
"""A policy is shown under this name if it is the only one."""
DEFAULT_POLICY = "default"
"""`--policy` takes this name for the built-in policy."""
SLURM = str(BaselineName.SLURM)
SLURM_YOUNGEST = str(BaselineName.SLURM_YOUNGEST)
SLURMS = (SLURM, SLURM_YOUNGEST)
"""These baselines are not always replayed, and a policy may have the name of one."""
BUILT_IN = (ACTUAL, *(str(name) for name in reversed(BaselineName) if name not in SLURMS))
"""Policies are always compared with these, in the order of the report's columns."""

DESCRIPTIONS = {
    ACTUAL: "what really happened",
    BaselineName.PRIORITY: (
        "a typical priority scheduler, which ranks jobs as the policy does, but preempts the "
        "newest job at once, however much work that loses"
    ),
    BaselineName.POOLED: (
        "one queue for all GPUs, in order of arrival, in which a job that fits may overtake"
    ),
    BaselineName.PARTITIONED: "each team on its own nodes, where a job that fits may overtake",
    BaselineName.FIFO: "strict order of arrival, with each team on its own nodes if it has any",
    SLURM: (
        "a model of Slurm with multifactor priority, backfill and preemption by QOS, set up as "
        "near to the policy as it can be"
    ),
    SLURM_YOUNGEST: "that model of Slurm with SchedulerParameters=preempt_youngest_first",
}


def is_built_in(name: str, report: Mapping[str, Any]) -> bool:
    """Return whether a report's scheduler is other than a policy."""
    return name in BUILT_IN or (name in SLURMS and "slurm" in report)


def policy_name(name: str) -> str:
    return "Giveway" if name == ONLY_POLICY else name
