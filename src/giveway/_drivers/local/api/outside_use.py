"""This module names the processes outside Giveway that a job waits for.

The engine takes them for jobs that it cannot stop, and knows nothing of processes.
"""

from giveway._drivers.local.api.resource_request import with_stated_profiles
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.external import describe_uses
from giveway._drivers.local.host.machine import Slot
from giveway._model import reasons
from giveway._model.gpu_models import models_named
from giveway._model.reasons import InsufficientGpus, NoSliceFree, Reason
from giveway._model.resources import Request, SharingMode, show_gpus
from giveway._protocol.status import ReasonStatus
from giveway._service.reports import reason_report

_WAITS_IN_THE_QUEUE = (
    reasons.AtLimit,
    reasons.AtProtectedCap,
    reasons.AwaitingRelease,
    reasons.AwaitingTurn,
    reasons.Behind,
    reasons.BehindDeadline,
    reasons.DevicesUnavailable,
    reasons.Fragmented,
    reasons.HeldBack,
    reasons.InsufficientGpus,
    reasons.NoSliceFree,
    reasons.NominationFailed,
    reasons.NotLent,
    reasons.NotYetWorthIt,
    reasons.OverBudget,
    reasons.PreemptionOff,
    reasons.ReservedForAnother,
    reasons.Starving,
    reasons.StarvingBlocked,
    reasons.VictimsCannotSave,
    reasons.WithinMinRuntime,
)
"""A job that waits for one of these might start sooner if outside use gave a GPU back."""


def current_reason(
    driver: LocalDriver, reason: Reason | None, now: float, request: Request
) -> ReasonStatus | None:
    """Report the reason for a job's present state. Its request says which GPUs bear on it."""
    reason = reason and with_stated_profiles(reason, request, driver.machine)
    report = reason_report(reason, now, driver.loop.date_ahead)
    if not (report and isinstance(reason, _WAITS_IN_THE_QUEUE)):
        return report
    clauses = describe_uses(
        {
            use: pids
            for use, pids in driver.external.pids.items()
            # A GPU that the job could not use still counts against its team.
            if isinstance(reason, reasons.AtLimit)
            or _could_use(request, driver.machine.slots[use.slot_number])
        }
    )
    if not (clauses and isinstance(reason, InsufficientGpus | NoSliceFree)):
        return {**report, "text": "; ".join([report["text"], *clauses])}
    wanted = reason.wanted if isinstance(reason, NoSliceFree) else show_gpus(reason.needed)
    if driver.journal.runs:
        clauses.append("it is not allowed to preempt enough jobs")
    return {**report, "text": f"it needs {wanted}, but {', and '.join(clauses)}"}


def _could_use(request: Request, slot: Slot) -> bool:
    task = request.tasks[0]
    if not (task.devices and models_named(request.models, [slot.model])):
        return False
    wanted = task.device_request
    if wanted is None:
        return slot.parent is None
    if slot.parent is None:
        return wanted.modes != (SharingMode.MIG,)
    return SharingMode.MIG in wanted.modes and wanted.profile in ("", slot.slice.profile)
