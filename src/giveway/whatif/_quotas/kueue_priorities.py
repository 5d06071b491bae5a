"""This module turns Kueue's WorkloadPriorityClasses into tiers."""

from collections import defaultdict

from giveway._kube.objects.kueue import GROUP
from giveway._policy.schema import DEFAULT_TIERS
from giveway.whatif._quotas.draft import CLOSED_TIER, Draft, check_size
from giveway.whatif._quotas.manifests import Manifest, Manifests

_DEFAULT_TIER = "standard"


def add_tiers(manifests: Manifests, draft: Draft) -> None:
    """Make a tier of each value. A workload with no class has the value 0, and the default tier."""
    classes = manifests.of_kind("WorkloadPriorityClass", GROUP)
    if not classes:
        return
    names_by_value: dict[int, list[str]] = defaultdict(list, {0: []})
    for name, value in sorted({each.name: _value_of(each) for each in classes}.items()):
        names_by_value[value].append(name)
    check_size(tiers=len(names_by_value) + 1)

    built_in = {tier.name for tier in DEFAULT_TIERS}
    draft.tiers["critical"] = dict(CLOSED_TIER)
    for value, names in sorted(names_by_value.items(), reverse=True):
        tier = names[0] if value else _DEFAULT_TIER
        # A built-in name would bring that tier's rules, and its PriorityClass, with it.
        while value and (tier in built_in or tier in draft.tiers):
            tier = f"kueue-{tier}"
        draft.tiers[tier] = {"priority_classes": names or None}
    draft.comments.append(
        "Each value of a WorkloadPriorityClass becomes a tier, which may preempt lower ones."
    )


def _value_of(priority_class: Manifest) -> int:
    value = priority_class.raw.get("value", 0)
    if isinstance(value, bool) or not str(value).removeprefix("-").isdecimal():
        raise ValueError(f"the value of WorkloadPriorityClass {priority_class.name} is no integer")
    return int(value)
