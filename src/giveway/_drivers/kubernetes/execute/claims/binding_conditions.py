"""This module reads whether a claim's devices are ready, for those that a driver has to attach."""

from giveway._kube.objects.dra import ResourceClaim
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason


def awaited_condition(claim: ResourceClaim) -> str | None:
    """Return words for a binding condition that is not true yet, or None if all are.

    Raise NotSchedulable if the driver reports that a device has failed.
    """
    awaited = None
    for result in claim.results:
        if not result.binding_conditions:
            continue
        identity = (result.driver, result.pool, result.device, result.share_id)
        true = {
            condition.type: condition
            for report in claim.status.devices
            if (report.driver, report.pool, report.device, report.share_id) == identity
            for condition in report.conditions or ()
            if condition.status == "True"
        }
        for name in result.binding_failure_conditions:
            if failure := true.get(name):
                details = f": {failure.message.rstrip('.')}" if failure.message else ""
                message = f"the driver of device {result.id} reports {name}{details}."
                raise NotSchedulable(PendingReason.WAITING_FOR_DEVICE, message)
        for name in result.binding_conditions:
            if name not in true:
                awaited = awaited or f"device {result.id} to report {name}"
    return awaited
