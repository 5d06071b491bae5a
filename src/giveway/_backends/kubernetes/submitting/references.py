"""This module checks that the jobs and claims that a submission names are there."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.names import Name, jobs_path
from giveway._backends.kubernetes.submitting.pod_template import PodTemplate
from giveway._backends.kubernetes.targets import advice_on_namesakes
from giveway._kube.client.api import Api, ApiError
from giveway._kube.translate import steering
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._protocol.task_numbers import TaskNumbers

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}


def within(namespace: str, job_ids: Sequence[str]) -> list[str]:
    """Return the ids of `--after` as the scheduler reads them, which is with no namespace."""
    names = [job_id.removeprefix(f"{namespace}/") for job_id in job_ids]
    if foreign := next((name for name in names if "/" in name), None):
        raise UserError(
            f"a job can wait only for a Job or a sweep of its own namespace, {namespace}. "
            f"{quoted(foreign)} is not one."
        )
    try:
        return list(map(str, steering.parse_awaited(steering.awaited_text(names))))
    except ValueError as error:
        raise UserError(f"--after: {str(error).rstrip('.')}.") from None


async def check_awaited(api: Api, namespace: str, spec: JobSpec) -> None:
    """Refuse to wait for a job that is not there, since the scheduler would wait for ever."""
    path = jobs_path(namespace)
    for awaited in steering.parse_awaited(steering.awaited_text([*spec.after, *spec.after_any])):
        # A Job's own name may end as a task's id does.
        if not {",", ":"} & set(awaited.tasks) and await api.find(f"{path}/{awaited}"):
            continue
        query = {"labelSelector": f"{steering.SWEEP}={awaited.name}"}
        tasks = json.loads(await api.get(path, query))["items"]
        if not tasks:
            kind = "sweep" if awaited.tasks else "Job or sweep"
            named = Name(namespace, awaited.name)
            advice = await advice_on_namesakes(api, named)
            raise UserError(f"there is no {kind} {named} to wait for. {advice}".rstrip())
        numbers = {task["metadata"]["labels"].get(steering.TASK) for task in tasks}
        for number in TaskNumbers.parse(awaited.tasks):
            if str(number) not in numbers:
                raise UserError(f"sweep {namespace}/{awaited.name} has no task {number}.")


async def check_claims(
    api: Api, namespace: str, spec: JobSpec, template: PodTemplate, *, has_many_pods: bool
) -> list[str]:
    """Refuse a claim that is not there, and warn of one that would keep pods from starting."""
    warnings = []
    named_by = dict.fromkeys(template.claims, "the pod template")
    named_by |= {volume.claim: "--volume" for volume in spec.volumes}
    path = f"{Name(namespace, '').namespace_path}/persistentvolumeclaims"
    for name, source in named_by.items():
        try:
            claim = await api.find(f"{path}/{quote(name, safe='')}")
        except ApiError as error:
            if error.is_denied_by_rbac:
                break  # A user may mount what they may not read. `why` tells if it is missing.
            raise
        if claim is None:
            raise UserError(
                f"{source}: namespace {namespace} has no PersistentVolumeClaim {one_line(name)}. "
                "'kubectl get pvc' lists them."
            )
        if has_many_pods and not _SHARED_MODES.intersection(claim["spec"].get("accessModes", ())):
            warnings.append(
                f"only one node at a time can mount the claim {name}, so pods on other nodes "
                "cannot start. Use a claim that is ReadWriteMany."
            )
    return warnings
