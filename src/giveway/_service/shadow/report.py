"""A shadow report totals shadow mode's verdicts over a period, in hours and in money.

Each moment of a cluster belongs to one watch, the one that began first. A verdict counts only
within its own server's moments, so servers that overlap count nothing twice.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from giveway._model.resources import WHOLE
from giveway._policy.prices import ASSUMED_PRICE, Prices
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._service.metering.usage_report import PRICES, SHADOW_PRICES
from giveway._service.reports import Report, in_gpus
from giveway._service.shadow.wording import limits_of, summary_of
from giveway._store.ledger import reading, shadow
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import VerdictKind, VerdictSpan, Watch

_HOUR = 3600
_SUMS = ("seconds", "gpu_hours", "cost")
_SUMS_OF_STOPS = ("stops", "lost_seconds", "lost_gpu_hours", "lost_cost")


class _Part(NamedTuple):
    """This is what counts of one span: some of its seconds, and any stop that began it."""

    span: VerdictSpan
    since: float
    seconds: float
    lost: float | None


def stored_prices(ledger: Ledger) -> Prices:
    stored = reading.get_value(ledger, SHADOW_PRICES) or reading.get_value(ledger, PRICES)
    return Prices(*stored) if stored else Prices.of_policy(Policy())


def shadow_report(
    ledger: Ledger, since: float | None, until: float | None, now: float, prices: Prices
) -> Report:
    """Return the report. By default its period is from the first watch to the last."""
    watches = list(_without_overlaps(shadow.watches(ledger)))
    if not watches:
        raise UserError(
            f"{ledger.name} has nothing from shadow mode. Run 'giveway serve --shadow', with "
            "--kubernetes or --slurm, or name its ledger with --database."
        )
    last_seen = max(watch.until for watch in watches)
    if until is None:
        until = last_seen if since is None else max(now, last_seen)
    until = min(until, max(now, last_seen))
    since = min(watches[0].since if since is None else since, until)

    # A verdict that was first seen at the very last look is in the period too.
    end = until + 1 if until >= last_seen else until
    parts = list(_parts_of(shadow.verdicts_between(ledger, since, end), watches, since, end))
    lines = {
        kind.value: _lines([part for part in parts if part.span.kind == kind], prices)
        for kind in VerdictKind
    }
    models = {model for part in parts for model in part.span.gpus}
    assumed = sorted(model for model in models if prices.of(model).assumed)
    report: Report = {
        "shadow": True,
        "since": since,
        "until": until,
        "currency": prices.currency,
        "prices": prices.stated,
        "assumed_price": ASSUMED_PRICE if assumed else None,
        "assumed_for": assumed,
        "clusters": _clusters(watches, since, until),
        "totals": {kind: _total(kind, of_kind) for kind, of_kind in lines.items()},
        "teams": _teams(lines),
        **lines,
    }
    return report | {"summary": summary_of(report), "limits": limits_of(report)}


def _without_overlaps(watches: Iterable[Watch]) -> Iterator[Watch]:
    """Cut from each watch the time that an earlier one of its cluster covers."""
    covered_until: dict[str, float] = {}
    for watch in watches:
        covered = covered_until.get(watch.source, 0)
        if watch.until > covered:
            covered_until[watch.source] = watch.until
            yield replace(watch, since=max(watch.since, covered))


def _parts_of(
    spans: Iterable[VerdictSpan], watches: Iterable[Watch], since: float, until: float
) -> Iterator[_Part]:
    by_server: dict[str, list[Watch]] = defaultdict(list)
    for watch in watches:
        by_server[watch.server].append(watch)
    stopped_until: dict[tuple[str, str], float] = {}
    stops: set[tuple[str, str, str]] = set()
    for span in spans:
        owned = [
            (max(span.since, watch.since), min(span.until, watch.until))
            for watch in by_server[span.server]
            if watch.since <= span.until and span.since <= watch.until
        ]
        if not owned:
            continue
        began = owned[0][0]
        lost = None
        if span.kind == VerdictKind.GAVE_WAY:
            job = span.source, span.subject
            if (*job, span.cause) not in stops:
                stops.add((*job, span.cause))
                # A job that gives way again can lose only what it has done since the last time.
                lost = min(span.lost, max(0, began - stopped_until.get(job, 0)))
            stopped_until[job] = max(stopped_until.get(job, 0), owned[-1][1])
        seconds = sum(max(0, min(end, until) - max(start, since)) for start, end in owned)
        if since <= began < until:
            yield _Part(span, began, seconds, lost)
        elif seconds:
            yield _Part(span, max(began, since), seconds, None)


def _lines(parts: Iterable[_Part], prices: Prices) -> list[Report]:
    """Return a line for each job, with the largest first."""
    by_job: dict[tuple[str, str], list[_Part]] = defaultdict(list)
    for part in parts:
        by_job[part.span.source, part.span.subject].append(part)
    lines = [_line(of_job, prices) for of_job in by_job.values()]
    return sorted(
        lines, key=lambda line: (-line.get("lost_cost", 0), -line["gpu_hours"], line["job"])
    )


def _line(parts: list[_Part], prices: Prices) -> Report:
    first = parts[0].span
    line: Report = {
        "job": first.job,
        "source": first.source,
        "team": first.team,
        "user": first.user,
        "tier": first.tier,
        "gpus": in_gpus(max(sum(part.span.gpus.values()) for part in parts)),
        "at": parts[0].since,
        "reason": first.reason,
        **_amounts([(part.span, part.seconds) for part in parts], prices),
    }
    if first.kind == VerdictKind.GAVE_WAY:
        stops = [(part.span, part.lost) for part in parts if part.lost is not None]
        line |= {"checkpoint": first.checkpoint, "stops": len(stops)}
        line |= {f"lost_{name}": amount for name, amount in _amounts(stops, prices).items()}
    return line


def _amounts(times: list[tuple[VerdictSpan, float]], prices: Prices) -> dict[str, float]:
    hours = [
        (model, seconds * gpus / WHOLE / _HOUR)
        for span, seconds in times
        for model, gpus in span.gpus.items()
    ]
    return {
        "seconds": round(sum(seconds for _, seconds in times), 3),
        "gpu_hours": round(sum(amount for _, amount in hours), 6),
        "cost": round(sum(amount * prices.of(model).amount for model, amount in hours), 4),
    }


def _total(kind: str, lines: list[Report]) -> Report:
    names = (*_SUMS, *_SUMS_OF_STOPS) if kind == VerdictKind.GAVE_WAY else _SUMS
    sums = {name: round(sum(line[name] for line in lines), 6) for name in names}
    return {"jobs": len(lines), **sums}


def _teams(lines: dict[str, list[Report]]) -> list[Report]:
    by_team: dict[str, dict[str, list[Report]]] = defaultdict(lambda: {kind: [] for kind in lines})
    for kind, of_kind in lines.items():
        for line in of_kind:
            by_team[line["team"]][kind].append(line)
    return [
        {"team": team} | {kind: _total(kind, of_kind) for kind, of_kind in own.items()}
        for team, own in sorted(by_team.items())
    ]


def _clusters(watches: Iterable[Watch], since: float, until: float) -> list[Report]:
    """Return each cluster that was watched in the period, or all of them if none was."""
    by_source: dict[str, list[Watch]] = defaultdict(list)
    for watch in watches:
        by_source[watch.source].append(watch)
    clusters = [_cluster(own, since, until) for own in by_source.values()]
    return [cluster for cluster in clusters if cluster["watched_seconds"]] or clusters


def _cluster(watches: list[Watch], since: float, until: float) -> Report:
    gaps = []
    watched = measured = 0.0
    seen_until = since
    for watch in watches:
        start, end = max(watch.since, since), min(watch.until, until)
        if start < end:
            if seen_until < start:
                gaps.append({"since": seen_until, "until": start})
            seen_until = end
            watched += end - start
            measured += end - start if watch.measures_use else 0
    if seen_until < until:
        gaps.append({"since": seen_until, "until": until})
    return {
        "source": watches[-1].source,
        "title": watches[-1].title,
        "judges_order": watches[-1].judges_order,
        "watched_seconds": round(watched, 3),
        "unwatched_seconds": round(sum(gap["until"] - gap["since"] for gap in gaps), 3),
        "measured_seconds": round(measured, 3),
        "gaps": gaps,
    }
