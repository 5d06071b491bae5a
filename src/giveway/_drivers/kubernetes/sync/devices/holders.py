"""This module chooses the one pod that is charged for a claim, which several pods may share.

The engine preempts the holder to free the claim's GPUs, and the other pods then stop with it. So
the holder is whichever of them is the hardest to preempt.
"""

from giveway._drivers.kubernetes.sync.pod_info import ClaimInfo, PodInfo
from giveway._policy.schema import Policy


def holder_of(claim: ClaimInfo, policy: Policy, now: float) -> PodInfo | None:
    """Return None if no pod on the claim's node uses it, or no pod's stop would free it."""
    pods = [info for info in claim.users if info.node and claim.node in ("", info.node)]
    if len(pods) < 2:
        return next(iter(pods), None)
    jobs = {info.running_job_id for info in pods if info.is_live}
    if len(jobs) > 1 and not claim.has_gpus:
        return None  # Jobs are not stopped together merely because they share a NIC.
    tiers = {tier.name: position for position, tier in enumerate(policy.tiers)}

    def ease_of_preempting(info: PodInfo) -> tuple[float, ...]:
        record = info.record
        is_new = info is not claim.holder
        if record is None:
            return not info.is_live, False, -1, is_new, info.created_at
        attributes = record.attributes
        is_exempt = attributes.untiered_service and not policy.kubernetes.preempt_serving
        can_be_evicted = not is_exempt and info.no_eviction_until <= now
        tier = tiers.get(attributes.tier, len(tiers))
        is_stopping = record.stopping is not None
        has_no_budget = info.disruption is None
        order = (can_be_evicted, tier, has_no_budget, is_new, record.started_at)
        return not info.is_live, is_stopping, *order

    return min(pods, key=ease_of_preempting)


def holders_for(info: PodInfo) -> set[str]:
    """Return the other jobs that are charged for GPUs which this pod uses."""
    holders = (claim.holder_job_id for claim in info.claims if claim.has_gpus)
    return set(filter(None, holders)) - {info.running_job_id}
