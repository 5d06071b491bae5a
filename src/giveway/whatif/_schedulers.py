"""This module names the schedulers that a comparison shows, and describes each."""

from giveway._engine import BaselineName

ACTUAL = "actual"
"""This name stands for what really happened."""
ONLY_POLICY = "giveway"
"""A policy is shown under this name if it is the only one."""
DEFAULT_POLICY = "default"
"""`--policy` takes this name for the built-in policy."""
BUILT_IN = (ACTUAL, *map(str, reversed(BaselineName)))
"""These are what policies are compared with, in the order of the report's columns."""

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
}


def policy_name(name: str) -> str:
    return "Giveway" if name == ONLY_POLICY else name
