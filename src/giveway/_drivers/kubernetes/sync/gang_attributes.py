"""A gang is one job, so the labels of its pods have to be merged into one set of attributes."""

from collections.abc import Sequence, Sized

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.translate.attributes import JobAttributes
from giveway._model.resources import Topology
from giveway._policy.admission import time_limit_for
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError


def conflict_among(pods: Sequence[PodInfo]) -> str | None:
    """Return a message if the pods state different values for something that a gang has one of."""
    stated = [info.attributes for info in pods if info.attributes]
    teams = {attributes.team for attributes in stated}
    tiers = {attributes.tier for attributes in stated if attributes.has_explicit_tier}
    for what, names in (("teams", teams), ("tiers", tiers)):
        if len(names) > 1:
            listed = " and ".join(sorted(names))
            return f"the gang's pods are in {what} {listed}. Put them all in the same one."
    models = {attributes.models for attributes in stated if attributes.models}
    levels = {attributes.topology.required for attributes in stated if attributes.topology} - {None}
    by_key: dict[str, Sized] = {
        "gpu-model": models,
        "topology-required": levels,
        "deadline": {attributes.deadline for attributes in stated} - {None},
        "escalate": {attributes.escalate_to for attributes in stated} - {None},
    }
    for key, values in by_key.items():
        if len(values) > 1:
            return f"the gang's pods differ in {key}. Give them all the same value."
    return None


def deadline_problem(pods: Sequence[PodInfo], policy: Policy) -> str | None:
    """Return a message if one pod's deadline does not go with the time limit of its whole gang."""
    merged = gang_attributes(pods)
    if merged.deadline is not None and merged.time_limit is None:
        return (
            "the gang has a deadline, but the pod that sets its time limit has none. "
            "Set giveway.dev/time-limit on all of its pods."
        )
    if merged.escalate_to and (higher := policy.tier(merged.escalate_to)):
        try:
            time_limit_for(higher, merged.time_limit)
        except UserError as error:
            return f"the gang cannot escalate: {error}"
    return None


def gang_attributes(pods: Sequence[PodInfo]) -> JobAttributes:
    """Return the attributes of the pod that leads: one that names its tier, with the most GPUs."""
    stated = {info: info.attributes for info in pods if info.attributes}
    leader = max(stated, key=lambda info: (stated[info].has_explicit_tier, info.task.gpus))
    may_preempt = all(attributes.may_preempt for attributes in stated.values())
    merged = replace(stated[leader], may_preempt=may_preempt)
    merged = _with_deadline_of(list(stated.values()), merged)
    return _with_placement_rules_of(list(stated.values()), merged)


def remainder_attributes(
    pods: Sequence[PodInfo], running: JobAttributes, promoted_from: str | None
) -> JobAttributes:
    """Return the attributes of pods that join a gang, which started with those of `running`.

    A pod that asks for another tier or team gets it, and so will the gang once all of its pods do.
    The pods of a promoted gang still name the tier that it was `promoted_from`, which is no change.
    """
    own = gang_attributes(pods) if pods else running
    names_a_tier = own.has_explicit_tier and own.tier != promoted_from
    asks_for_no_change = own.team == running.team and not names_a_tier
    return _with_placement_rules_of([own, running], running if asks_for_no_change else own)


def _with_deadline_of(stated: list[JobAttributes], merged: JobAttributes) -> JobAttributes:
    """Let the deadline that any pod states hold for its whole gang. The time limit stays."""
    dated = [attributes for attributes in stated if attributes.deadline is not None]
    if not dated:
        return merged
    source = next((attributes for attributes in dated if attributes.escalate_to), dated[0])
    return replace(merged, deadline=source.deadline, escalate_to=source.escalate_to)


def _with_placement_rules_of(stated: list[JobAttributes], merged: JobAttributes) -> JobAttributes:
    """Let the models or the topology that any pod states hold for its whole gang."""
    topologies = [attributes.topology for attributes in stated if attributes.topology]
    required = next((topology.required for topology in topologies if topology.required), None)
    preferred = next((topology.preferred for topology in topologies if topology.preferred), ())
    return replace(
        merged,
        models=next((attributes.models for attributes in stated if attributes.models), ()),
        topology=Topology(required, preferred) if topologies else None,
    )
