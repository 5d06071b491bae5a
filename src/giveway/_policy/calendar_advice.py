"""This module warns of reservations that are valid, but may not do what their author meant."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from giveway._model.gpu_models import models_like
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts, Node, quota_total, show_gpus
from giveway._policy.admission import may_use
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry, Policy, Tier
from giveway._protocol.errors import suggest

_MOST_NODES_LISTED = 8


def reservation_warnings(policy: Policy) -> Iterator[str]:
    """Yield the warnings that depend on neither the fleet nor the date."""
    entries = policy.reservations
    if not policy.preemption.enabled and any(entry.team for entry in entries.values()):
        yield (
            "preemption.enabled is false, so no job is stopped for a team's reservation. Its GPUs "
            "take only jobs whose time limit ends before it, and are not lent."
        )
    for tier in policy.tiers:
        kept_off = (name for name, entry in entries.items() if _keeps_off(policy, entry, tier))
        if name := next(kept_off, None):
            yield (
                f"tier '{tier.name}' is protected and has no time limit, so from now on its jobs "
                f"that state none are kept off the GPUs of reservations.{name}. "
                f"Set tiers.{tier.name}.default_time_limit, or the reservation's lead_time."
            )
    yield from _plain_jobs_kept_off(policy)
    for name, entry in entries.items():
        if entry.repeat and (entry.time_zone or "").startswith(("+", "-")):
            yield (
                f"reservations.{name} repeats at the offset {entry.time_zone}, so it will drift "
                "by an hour against clocks that change for daylight saving. "
                "Set time_zone, as in Europe/Berlin or UTC."
            )
        yield from _above_limits(policy, name, entry)
    yield from unknown_team_warnings(policy)


def unknown_team_warnings(policy: Policy) -> Iterator[str]:
    for name, entry in policy.reservations.items():
        if entry.team and policy.teams and entry.team not in policy.teams:
            yield (
                f"reservations.{name}: '{entry.team}' is not under teams, so it can only be a "
                f"user's or a namespace's own team.{_nearest(entry.team, list(policy.teams))}"
            )


def past_warnings(policy: Policy, now: float) -> Iterator[str]:
    for name, entry in policy.reservations.items():
        if not entry.on_trace_clock and not next(occurrences(entry, now), None):
            yield f"reservations.{name} is wholly in the past. Correct its date, or remove it."


def trace_clock_problem(policy: Policy) -> str | None:
    """Say why a server cannot use a policy that was written for a replay."""
    for name, entry in policy.reservations.items():
        if entry.on_trace_clock:
            return (
                f"reservations.{name}.start is a number, which only a replay can use, as seconds "
                "on its history's clock. For a server, write a date such as 2027-01-12T14:00Z."
            )
    return None


def reservation_fleet_warnings(
    policy: Policy, capacity: Amounts, nodes: Sequence[Node]
) -> Iterator[str]:
    """Yield the warnings that depend on which GPUs there are. Some need the `nodes`."""
    if not policy.reservations:
        return
    models = [model for model in capacity if model != ALL_MODELS]
    sizes = {node.name: len(node.devices) for node in nodes}
    withheld = _withheld_by_team(policy)
    for name, entry in policy.reservations.items():
        for model in entry.gpus if models else ():
            if model != ALL_MODELS and not models_like([model], models):
                yield (
                    f"reservations.{name}: no GPU is of model '{model}', so it gets none. "
                    f"{suggest(model, filter(None, models))}"
                )
        if sizes:
            yield from _unknown_places(name, entry, sizes)
        if entry.team and withheld and models:
            yield from _kept_out(policy, name, entry, withheld, capacity[ALL_MODELS], sizes)


def _plain_jobs_kept_off(policy: Policy) -> Iterator[str]:
    tiers = [
        f"'{tier.name}'"
        for tier in policy.tiers
        if not (tier.protected or tier.default_time_limit or tier.max_time_limit)
    ]
    names = [name for name, entry in policy.reservations.items() if entry.lead_time is None]
    if not (tiers and names):
        return
    when = "all week" if policy.reservations[names[0]].repeat else "from now until it is over"
    others = f", as they are for {len(names) - 1} more" if names[1:] else ""
    yield (
        f"there is no default_time_limit for tier {' or '.join(tiers)}, so jobs that state no time "
        f"limit and do not save on notice are kept off the GPUs of reservations.{names[0]} "
        f"{when}{others}. Set those tiers' default_time_limit, or the reservation's lead_time, "
        "as in lead_time: 1d."
    )


def _keeps_off(policy: Policy, entry: CalendarEntry, tier: Tier) -> bool:
    if not tier.protected or tier.default_time_limit or tier.max_time_limit:
        return False
    if entry.lead_time is not None:
        return False
    if tier.teams is None and policy.team_defaults.protected != 0:
        return True
    parents = {team.parent for team in policy.teams.values()}
    return any(
        name not in parents
        and policy.team(name).protected != 0
        and may_use(policy, name, tier)
        and entry.team not in policy.ancestors(name)
        for name in (*(tier.teams or ()), *policy.teams)
    )


def _above_limits(policy: Policy, name: str, entry: CalendarEntry) -> Iterator[str]:
    in_all = quota_total(entry.gpus) or len({*entry.cards}) * max(1, len({*entry.nodes})) * WHOLE
    for team in policy.ancestors(entry.team) if entry.team else ():
        for model, limit in policy.team(team).limit.items():
            of_model = sum(entry.gpus[each] for each in models_like([model], entry.gpus))
            if (reserved := in_all if model == ALL_MODELS else of_model) > limit:
                yield (
                    f"reservations.{name} is for {show_gpus(reserved, model)}, but the limit of "
                    f"team {team} lets it use only {limit / WHOLE:g}. Raise the limit."
                )


def _unknown_places(name: str, entry: CalendarEntry, sizes: dict[str, int]) -> Iterator[str]:
    if unknown := [node for node in entry.nodes if node not in sizes]:
        others = f", nor {len(unknown) - 1} more of its nodes" if unknown[1:] else ""
        hint = f" {suggest(unknown[0], sizes)}" if len(sizes) <= _MOST_NODES_LISTED else ""
        yield f"reservations.{name}: there is no node '{unknown[0]}'{others}.{hint}"
    if entry.cards:
        most = max(sizes.get(node, 0) for node in entry.nodes or sizes)
        yield from unknown_cards(name, entry, most)


def unknown_cards(name: str, entry: CalendarEntry, gpus: int) -> Iterator[str]:
    """Warn of the cards that an entry names, and that a node with so many GPUs lacks."""
    unknown = [str(card) for card in sorted({*entry.cards}) if card >= gpus]
    if gpus and unknown:
        listed = " or ".join(filter(None, (", ".join(unknown[:-1]), unknown[-1])))
        yield (
            f"reservations.{name}: there is no GPU {listed}. "
            f"They are numbered from 0 to {gpus - 1}."
        )


def _withheld_by_team(policy: Policy) -> dict[str, int]:
    """Return the GPUs that each team's lending limit keeps from others while it runs nothing."""
    withheld = {}
    for name, team in policy.teams.items():
        if lent := team.lending_limit:
            guarantee = policy.guarantee(name)
            amounts = {ALL_MODELS: quota_total(guarantee)} if ALL_MODELS in lent else guarantee
            withheld[name] = sum(max(0, amounts[model] - most) for model, most in lent.items())
    return withheld


def _kept_out(
    policy: Policy,
    name: str,
    entry: CalendarEntry,
    withheld: dict[str, int],
    capacity: int,
    sizes: dict[str, int],
) -> Iterator[str]:
    own = set(policy.ancestors(entry.team or ""))
    others = {team: gpus for team, gpus in withheld.items() if gpus and team not in own}
    # A parent's guarantee covers its children's, so each tree counts once.
    tops = [team for team in others if others.keys().isdisjoint(policy.ancestors(team)[1:])]
    left = max(0, capacity - sum(others[team] for team in tops))
    on_nodes = (sizes.get(node, 0) for node in {*entry.nodes} or sizes)
    named = sum(min(size, len(entry.cards) or size) for size in on_nodes) * WHOLE
    reserved = quota_total(entry.gpus) or named
    if tops and left < reserved <= capacity:
        yield (
            f"reservations.{name} is for {show_gpus(reserved)}, but the lending limits of other "
            f"teams, such as {tops[0]}, may leave it only {left / WHOLE:g}. Raise those limits."
        )


def _nearest(word: str, known: list[str]) -> str:
    return "".join(f" Did you mean '{each}'?" for each in get_close_matches(word, known, n=1))
