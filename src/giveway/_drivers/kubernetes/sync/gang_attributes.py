"""A gang is one job, so the labels of its pods have to be merged into one set of attributes."""

from collections.abc import Sequence, Sized

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.translate.attributes import JobAttributes
from giveway._model.resources import Topology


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
    """Let the deadline that any pod states hold for its whole gang.

    The time limit is the shorter one, as the tier to escalate to was checked against that pod's.
    """
    dated = [attributes for attributes in stated if attributes.deadline is not None]
    if not dated:
        return merged
    source = next((attributes for attributes in dated if attributes.escalate_to), dated[0])
    time_limit = min(filter(None, (source.time_limit, merged.time_limit)))
    return replace(
        merged, deadline=source.deadline, escalate_to=source.escalate_to, time_limit=time_limit
    )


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
