"""This module snoozes pods, by an annotation whose time the scheduler then caps by its policy."""

import math
import time

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.names import Name
from giveway._backends.kubernetes.targets import Finder, NoSuchJob, Target
from giveway._backends.protocol import SnoozeResult
from giveway._kube.client.api import ApiError
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.steering import date_text
from giveway._protocol.errors import UserError


async def snooze(cluster: Cluster, job_id: str, seconds: float) -> SnoozeResult:
    """Snooze the pod of this name, or else the pods that the job of this name has now."""
    api = cluster.session.api
    named = cluster.parse_id(job_id)
    if not named.is_gang and await api.find(named.path):
        subject, paths = f"pod {named}", [named.path]
    else:
        target = await _job_named(cluster, job_id, named)
        members = (member for work in target.works for member in work.members)
        subject, paths = f"job {target.id}", [each.pod.path for each in members if not each.is_over]
        if not paths:
            raise UserError(f"{subject} has no pod to snooze.")
    annotations = {f"{PREFIX}snooze-until": date_text(math.ceil(time.time() + seconds))}
    for path in paths:
        await api.patch(path, {"metadata": {"annotations": annotations}})
    return {"subject": subject, "seconds": seconds, "is_confirmed": False}


async def _job_named(cluster: Cluster, job_id: str, named: Name) -> Target:
    try:
        return await Finder(cluster, cluster.session.api).find(job_id)
    except (NoSuchJob, ApiError) as error:
        # To snooze a pod takes no right to list anything.
        if isinstance(error, ApiError) and error.status != 403:
            raise
    if named.is_gang:
        raise UserError(f"{job_id} is a gang. Name one of its pods, which snoozes all of them.")
    raise UserError(f"there is no pod {named}, nor a job of that name. Write NAMESPACE/NAME.")
