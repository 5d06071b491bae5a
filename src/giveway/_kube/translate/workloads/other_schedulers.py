"""This module leaves out of a gang the roles whose pods will go to another scheduler.

People often name a scheduler only in the template that asks for GPUs. A gang that waited for the
other pods would never start.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from giveway._kube.objects.core import Pod
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._kube.translate.workloads.workload import Workload

_OF_ANOTHER_SCHEDULER = (
    "the {} pods have another schedulerName, so they are not in the gang, and start by themselves."
)


def without_other_schedulers(
    workload: Workload, pod: Pod, templates: Mapping[str, Pod]
) -> Workload:
    """Narrow a pod's gang, given the template of each role."""
    gang = workload.gang
    own = _scheduler_of(pod)
    if gang is None or gang.role not in templates or _scheduler_of(templates[gang.role]) != own:
        return workload  # Its scheduler was set when it was made, so the templates do not tell.
    outside = [
        name
        for name, role in gang.roles.items()
        if role.count and _scheduler_of(templates[name]) != own
    ]
    if not outside:
        return workload
    roles = {name: role for name, role in gang.roles.items() if name not in outside}
    warning = _OF_ANOTHER_SCHEDULER.format(" and ".join(name.lstrip(":") for name in outside))
    # Another scheduler's pods are stopped along with the gang only if they have no GPUs.
    leaves_gpus = any(gpus_in(requests_of(templates[name])) for name in outside)
    gang = replace(gang, roles=roles, is_all_of_owner=gang.is_all_of_owner and not leaves_gpus)
    return replace(workload, gang=gang, warnings=(*workload.warnings, warning))


def _scheduler_of(pod: Pod) -> str:
    return pod.spec.scheduler_name or "default-scheduler"
