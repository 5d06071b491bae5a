"""Waste among the GPUs that are held."""

from collections.abc import Iterator

from giveway._audit.findings import Basis, Finding, Kind, Uncounted
from giveway._audit.fleet import SETTLES_WITHIN, Fleet, Holder
from giveway._audit.use import Use
from giveway._model import mig
from giveway._model.resources import WHOLE
from giveway._policy.schema import IdleRules
from giveway._protocol.units import count_of, show_duration, show_memory

_HEADROOM = 1.2
_REPLICAS = (4, 2)
# Time-slices wait for each other, so a card is filled only half.
_FULLEST_SHARED_CARD = 50


def waste_in_held(
    fleet: Fleet, uses: dict[Holder, Use | None], rules: IdleRules, uncounted: Uncounted
) -> Iterator[Finding]:
    snapshot = all(since == until for since, until in fleet.spans)
    for holder in fleet.holders:
        use = uses[holder]
        found = _without_telemetry(holder, use, fleet.at)
        if not found and use:
            found = _idle(holder, use, rules, snapshot)
        long_enough = use and (snapshot or use.seconds >= rules.after * 0.9)
        if not found and use and long_enough and use.peak >= rules.below:
            found = _unused_cards(holder, use, rules) or _sliceable(holder, use)
        if found:
            kind, gpus, evidence, mend, basis = found
            taken = uncounted.take(holder, gpus)
            yield Finding(kind, holder.id, holder.team, taken, evidence, mend, basis)


_Found = tuple[Kind, int, str, str, Basis] | None


def _without_telemetry(holder: Holder, use: Use | None, now: float) -> _Found:
    if use and not use.is_quiet:
        return None
    if holder.trouble:
        mend = (
            "Mend or delete it: a pod keeps its GPUs until all its containers have ended for good."
        )
        return Kind.IDLE, holder.gpus, f"{holder.trouble}.", mend, Basis.SNAPSHOT
    if holder.missing_pods and now - holder.since >= SETTLES_WITHIN:
        evidence = (
            f"It has held GPUs for {show_duration(now - holder.since)}, and cannot work without "
            f"{count_of(holder.missing_pods, 'more pod')}."
        )
        mend = "Have a scheduler place it whole or not at all, as Giveway does with a gang."
        return Kind.HALF_PLACED, holder.gpus, evidence, mend, Basis.SNAPSHOT
    return None


def _idle(holder: Holder, use: Use, rules: IdleRules, snapshot: bool) -> _Found:
    quiet_for = max(use.quiet_for, holder.idle_for)
    is_long = quiet_for >= rules.after
    if not use.is_quiet or not (is_long or snapshot):
        return None
    if is_long:
        evidence = f"Under {rules.below:g}% busy for the last {show_duration(quiet_for)}"
    else:
        evidence = f"{use.peak:.0f}% busy at this one moment"
    if memory := holder.steps[-1] and holder.steps[-1].memory:
        evidence += f", with {show_memory(memory)} of GPU memory taken"
    if holder.interactive:
        mend = "Stop the notebook or shell. Idle reclaim would warn its owner, and then do so."
    elif holder.serving:
        mend = "If it may have no traffic for hours, scale it to zero or give it a slice."
    else:
        mend = "Stop it, or see what it is stuck on. Idle reclaim would warn its owner first."
    return (
        Kind.IDLE,
        holder.gpus,
        f"{evidence}.",
        mend,
        Basis.HISTORY if is_long else Basis.SNAPSHOT,
    )


def _when(use: Use) -> tuple[str, Basis]:
    if use.seconds:
        return f"in {show_duration(use.seconds)}", Basis.HISTORY
    return "at this moment", Basis.SNAPSHOT


def _unused_cards(holder: Holder, use: Use, rules: IdleRules) -> _Found:
    devices = sum(seat.devices for seat in holder.seats)
    if not 0 < use.quiet_cards < devices:
        return None
    when, basis = _when(use)
    evidence = f"{use.quiet_cards} of its {devices} GPUs did not reach {rules.below:g}% {when}."
    mend = f"Ask for {devices - use.quiet_cards}, or have the program use them all."
    return Kind.UNUSED_CARDS, holder.gpus * use.quiet_cards // devices, evidence, mend, basis


def _sliceable(holder: Holder, use: Use) -> _Found:
    seat = holder.seats[0]
    if (holder.gpus, seat.devices) != (WHOLE, 1) or use.memory is None or use.mean is None:
        return None
    family, needs = mig.family_of(seat.model), use.memory * _HEADROOM
    ways = [
        (mig.slice_of(seat.model, each.name).size, f"Ask for the MIG profile {each.name}.")
        for each in (family.profiles[:-1] if family else ())
        if family and each.memory >= needs and use.peak <= 100 * each.compute / family.compute
    ] or [
        (WHOLE // count, f"Ask for a time-slice, on a card that is shared {count} ways.")
        for count in _REPLICAS
        if needs * count <= (seat.memory or (family.profiles[-1].memory if family else 0))
        and use.mean * count <= _FULLEST_SHARED_CARD
    ]
    if not ways:
        return None
    (size, mend), (when, basis) = ways[0], _when(use)
    busy = f"{use.peak:.0f}% busy" + (f" ({use.mean:.0f}% on average)" if use.seconds else "")
    evidence = f"At most {busy}, and {show_memory(use.memory)} of GPU memory, {when}."
    return Kind.SLICEABLE, WHOLE - size, evidence, mend, basis
