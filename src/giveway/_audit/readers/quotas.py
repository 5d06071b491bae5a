"""This module reads teams' GPU quotas from ResourceQuotas, Kueue's ClusterQueues or the policy."""

from collections import Counter
from collections.abc import Iterator

from giveway._audit.fleet import Quota, RunningJob
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._kube.objects.kueue import CLUSTER_QUEUES
from giveway._kube.objects.quantity import units
from giveway._kube.objects.quotas import RESOURCE_QUOTAS
from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._model.resources import WHOLE, quota_total
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy

_QUOTA_KEYS = tuple(f"requests.{resource}" for resource in WHOLE_GPU_RESOURCES)


def quotas_of(objects: ClusterObjects, policy: Policy, running: list[RunningJob]) -> list[Quota]:
    """Return the quotas in the cluster, or the policy's guarantees if there are none."""
    quotas = [*quotas_by_namespace(objects, policy).values(), *_of_cluster_queues(objects)]
    return quotas or _guarantees(policy, running)


def quotas_by_namespace(objects: ClusterObjects, policy: Policy) -> dict[str, Quota]:
    """Return, for each namespace, the ResourceQuota that has the fewest GPUs left."""
    tightest: dict[str, Quota] = {}
    for resource_quota in objects.all(RESOURCE_QUOTAS):
        namespace = resource_quota.metadata.namespace
        status = resource_quota.status
        for key in _QUOTA_KEYS:
            if key not in status.hard:
                continue
            quota = Quota(
                team=teams_of_namespace(policy, namespace)[0],
                limit=units(status.hard[key]) * WHOLE,
                used=units(status.used.get(key, 0)) * WHOLE,
            )
            if namespace not in tightest or quota.unused < tightest[namespace].unused:
                tightest[namespace] = quota
    return tightest


def _of_cluster_queues(objects: ClusterObjects) -> Iterator[Quota]:
    for queue in objects.all(CLUSTER_QUEUES):
        if queue.status.pending_workloads:
            continue  # It is waiting itself, so it has no quota to spare.
        nominal = sum(
            units(quota.nominal_quota)
            for _, quota in queue.spec.quotas()
            if quota.name in WHOLE_GPU_RESOURCES
        )
        used = sum(
            units(usage.total)
            for flavor in queue.status.flavors_usage
            for usage in flavor.resources
            if usage.name in WHOLE_GPU_RESOURCES
        )
        yield Quota(f"ClusterQueue {queue.metadata.name}", nominal * WHOLE, used * WHOLE)


def _guarantees(policy: Policy, running: list[RunningJob]) -> list[Quota]:
    used = Counter[str]()
    for job in running:
        used[job.team] += job.gpus
    return [
        Quota(team, quota_total(policy.guarantee(team)), used[team])
        for team in policy.teams
        if not policy.children(team)
    ]
