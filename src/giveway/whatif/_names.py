"""The schedulers of a comparison."""

from giveway._engine import BaselineName

ACTUAL = "actual"
ONLY_POLICY = "giveway"
DEFAULT_POLICY = "default"
RESERVED = (ACTUAL, *map(str, reversed(BaselineName)))

MEANINGS = {
    ACTUAL: "what really happened",
    BaselineName.PRIORITY: (
        "a usual priority scheduler, which ranks jobs as the policy does, but stops the newest "
        "at once, whatever it loses"
    ),
    BaselineName.POOLED: "one queue for all GPUs, by arrival, where a job that fits may pass",
    BaselineName.PARTITIONED: "each team on its own nodes, where a job that fits may pass",
    BaselineName.FIFO: "strict order of arrival, with each team on its own nodes if it has any",
}
