"""This module arranges the teams as a tree. A team's figures include those of its children."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from giveway._engine import Engine
from giveway._model.resources import ALL_MODELS, WHOLE, quota_total
from giveway._policy.schema import Policy
from giveway._service.reports import Report, in_gpus
from giveway._store.ledger import series
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import Guarantees, source_of_guarantees
from giveway._web.over_time.frame import Frame, Present, read_frame, steps_of_span


def teams_now(engine: Engine) -> Report:
    """Return the teams in the order of the tree, with what they have at present."""
    policy = engine.policy
    views = {view.name: view for view in engine.teams()}
    budgets = engine.spend_limits_used()
    borrowed = Counter[str]()
    for view in views.values():
        for name in policy.ancestors(view.name):
            borrowed[name] += view.borrowed + view.elastic

    def figures(name: str) -> Report:
        held = views[name].used if name in views else 0
        return {
            "guarantee": in_gpus(quota_total(views[name].guarantee)) if name in views else 0,
            "held": in_gpus(held),
            # A job that has been given GPUs counts as borrowing a moment before it holds them.
            "borrowed": in_gpus(min(borrowed[name], held)),
            "budget_used": round(budgets[name], 3) if name in budgets else None,
        }

    return {
        "gpus": in_gpus(engine.capacity.get(ALL_MODELS, 0)),
        "teams": [row | figures(row["name"]) for row in _as_tree(policy, views)],
    }


def teams_over_time(ledger: Ledger, present: Present, span: str, policy: Policy) -> Report:
    """Return each team's mean GPUs, step by step. Past use is summed up today's tree."""
    steps = steps_of_span(ledger, present, span)
    totals = series.totals_by_step(ledger, present.source, steps, "team")
    frame = read_frame(ledger, present, steps, totals)
    lineages = {name: policy.ancestors(name) for name in {row.name for row in totals}}
    held: dict[str, list[float]] = defaultdict(lambda: [0.0] * steps.number)
    borrowed: dict[str, list[float]] = defaultdict(lambda: [0.0] * steps.number)
    for row in totals:
        for name in lineages[row.name]:
            held[name][row.step] += row.held
            borrowed[name][row.step] += row.borrowed
    source = source_of_guarantees(present.source, is_shadow=present.is_shadow)
    changes = series.guarantees_since(ledger, source, steps.since)
    guarantees = _guarantees_by_step(changes, frame)
    seconds = sum(frame.seconds)

    def figures(name: str) -> Report:
        return {
            "held": frame.means(held[name]),
            "borrowed": frame.means(borrowed[name]),
            "guarantee": [
                None if teams is None else teams.get(name, 0) / WHOLE for teams in guarantees
            ],
            "mean_held": round(sum(held[name]) / seconds, 2) if seconds else None,
            "mean_borrowed": round(sum(borrowed[name]) / seconds, 2) if seconds else None,
        }

    is_unknown = [
        teams is None and bool(covered)
        for teams, covered in zip(guarantees, frame.seconds, strict=True)
    ]
    return {
        "x": list(steps.starts),
        "step": steps.length,
        "unrecorded": frame.unrecorded,
        "guarantees_unknown": frame.stretches(is_unknown),
        "teams": [
            row | figures(row["name"]) for row in _as_tree(policy, [*policy.teams, *lineages])
        ],
    }


def _guarantees_by_step(changes: Sequence[Guarantees], frame: Frame) -> list[dict[str, int] | None]:
    """Return those that were in force at the end of each step, if the ledger knows."""
    moments = [change.at for change in changes]
    counts = [
        bisect.bisect_left(moments, start + frame.steps.length) for start in frame.steps.starts
    ]
    return [changes[count - 1].teams if count else None for count in counts]


def _as_tree(policy: Policy, names: Iterable[str]) -> Iterator[Report]:
    """Yield these teams and their ancestors, each followed by its children in order of name."""
    children: dict[str | None, list[str]] = defaultdict(list)
    with_ancestors = {each for name in names for each in policy.ancestors(name)}
    for name in sorted(with_ancestors, reverse=True):
        children[policy.team(name).parent].append(name)
    unseen = [(name, 0) for name in children[None]]
    while unseen:
        name, depth = unseen.pop()
        yield {"name": name, "parent": policy.team(name).parent, "depth": depth}
        unseen += [(child, depth + 1) for child in children[name]]
