"""This module names the processes outside Giveway that a job waits for.

The engine takes them for jobs that it cannot stop, and knows nothing of processes.
"""

from giveway._drivers.local.driver import LocalDriver
from giveway._model.reasons import (
    InsufficientGpus,
    NoSliceFree,
    PreemptionOff,
    Reason,
    VictimsCannotSave,
)
from giveway._model.resources import show_gpus
from giveway._protocol.status import ReasonStatus
from giveway._service.reports import reason_report


def current_reason(driver: LocalDriver, reason: Reason | None, now: float) -> ReasonStatus | None:
    """Report the reason for a job's present state."""
    report = reason_report(reason, now)
    if not (report and driver.external.pids):
        return report
    clauses = [
        f"GPU {use.slot_number} is held by {use.user} outside Giveway{_show_pids(pids)}"
        for use, pids in driver.external.pids.items()
    ]
    if isinstance(reason, PreemptionOff | VictimsCannotSave):
        return {**report, "text": "; ".join([report["text"], *clauses])}
    if not isinstance(reason, InsufficientGpus | NoSliceFree):
        return report
    wanted = reason.wanted if isinstance(reason, NoSliceFree) else show_gpus(reason.needed)
    if driver.journal.runs:
        clauses.append("it is not allowed to preempt enough jobs")
    return {**report, "text": f"it needs {wanted}, but {', and '.join(clauses)}"}


def _show_pids(pids: list[int]) -> str:
    return f" (pid {', '.join(map(str, pids))})" if pids else ""
