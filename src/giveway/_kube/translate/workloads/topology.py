"""This module carries over the topology that is declared for another scheduler or an operator."""

from typing import NamedTuple

from msgspec.structs import replace

from giveway._kube.objects.pod_groups import NetworkTopology, PodGroupSpec
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads.workload import Workload
from giveway._protocol.quoting import quoted

_REQUIRED = f"{PREFIX}topology-required"
_PREFERRED = f"{PREFIX}topology-preferred"
_KUEUE_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
_VOLCANO_MODE = "volcano.sh/network-topology-mode"
_VOLCANO_TIERS = (
    "volcano.sh/network-topology-highest-tier",
    "volcano.sh/network-topology-highest-tier-allowed",
)
_NUMBERED_TIER = "a tier of Volcano's that has a number and no name"
_OF_A_PART = "a topology for a part of a gang"


class _Rule(NamedTuple):
    """This is one declared topology."""

    source: str
    is_required: bool
    level: str = ""
    unsupported: str = ""
    """What it is, if Giveway has no such rule."""


# The keys whose value is a level, as rules that still lack it.
_KEY_RULES = (
    _Rule("kai.scheduler/topology-required-placement", True),
    _Rule("kai.scheduler/topology-preferred-placement", False),
    _Rule("leaderworkerset.sigs.k8s.io/exclusive-topology", True),
    _Rule("leaderworkerset.sigs.k8s.io/share-topology", True),
    _Rule("kai.scheduler/segment-topology-required-placement", True, unsupported=_OF_A_PART),
    _Rule("kai.scheduler/segment-topology-preferred-placement", False, unsupported=_OF_A_PART),
    _Rule("kueue.x-k8s.io/podset-slice-required-topology", True, unsupported=_OF_A_PART),
    _Rule(
        "kueue.x-k8s.io/podset-slice-required-topology-constraints", True, unsupported=_OF_A_PART
    ),
)


def with_declared_topology(workload: Workload, keys: Keys, group: PodGroupSpec | None) -> Workload:
    """Restate what is declared in Giveway's own keys, unless those are set.

    A requirement that cannot be restated raises NotSchedulable, until the user has chosen what
    should hold instead.
    """
    rules = _rules_in_keys(keys)
    if group:
        rules = _rules_in_group(group) + rules
    if not rules:
        return workload

    levels = {
        True: keys.get(_REQUIRED) or keys.get(_KUEUE_REQUIRED, ""),
        False: keys.get(_PREFERRED, ""),
    }
    for rule in rules:
        if not rule.unsupported:
            levels[rule.is_required] = levels[rule.is_required] or rule.level
    warnings = list(workload.warnings)
    for rule in rules:
        # What the whole gang keeps to, each of its parts does.
        if rule.level and rule.level in (levels[True], levels[rule.is_required]):
            continue
        what = rule.unsupported or "a second level of topology"
        problem = f"{rule.source} asks for {what}, which Giveway does not support."
        if rule.is_required and _REQUIRED not in keys and _PREFERRED not in keys:
            advice = f"Set {_REQUIRED} or {_PREFERRED}, to say what holds in its place."
            raise NotSchedulable(PendingReason.UNSUPPORTED, f"{problem} {advice}")
        warnings.append(f"{problem} It is ignored.")
    if levels[True] and workload.gang is None:
        warnings.append(
            f"the pod is in no gang, so it is not kept in one {quoted(levels[True])} with others."
        )
    restated = {_REQUIRED: levels[True], _PREFERRED: levels[False]}
    return replace(
        workload,
        keys={key: level for key, level in restated.items() if level} | workload.keys,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _rules_in_keys(keys: Keys) -> list[_Rule]:
    rules = [rule._replace(level=keys[rule.source]) for rule in _KEY_RULES if keys.get(rule.source)]
    for key in _VOLCANO_TIERS:
        if key in keys:
            is_required = keys.get(_VOLCANO_MODE, "").lower() != "soft"
            rules.append(_Rule(key, is_required, unsupported=_NUMBERED_TIER))
    return rules


def _rules_in_group(group: PodGroupSpec) -> list[_Rule]:
    source = "the PodGroup"
    rules = [_Rule(source, True, each.key) for each in group.scheduling_constraints.topology]
    kai = [(group.topology_constraint, "")]
    kai += [(subgroup.topology_constraint, _OF_A_PART) for subgroup in group.sub_groups]
    for constraint, unsupported in kai:
        if level := constraint.required_topology_level:
            rules.append(_Rule(source, True, level, unsupported))
        if level := constraint.preferred_topology_level:
            rules.append(_Rule(source, False, level, unsupported))
    volcano: list[tuple[NetworkTopology | None, str]] = [(group.network_topology, "")]
    volcano += [(policy.network_topology, _OF_A_PART) for policy in group.sub_group_policy]
    for network, unsupported in volcano:
        if network and (network.highest_tier_name or network.highest_tier_allowed is not None):
            name = network.highest_tier_name
            what = unsupported or ("" if name else _NUMBERED_TIER)
            rules.append(_Rule(source, network.mode != "soft", name, what))
    return rules
