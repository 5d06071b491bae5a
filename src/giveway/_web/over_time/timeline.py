"""This module says who has held the GPUs and who will, by tier and by team, for any fleet."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, takewhile
from typing import Literal, NamedTuple

from msgspec.structs import replace

from giveway._model.calendar import BookingView, Period
from giveway._model.resources import WHOLE
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import Policy
from giveway._protocol.units import count_of
from giveway._service.fleet_forecast import BookedPeriod, ExpectedRun, FleetForecast
from giveway._service.reports import Report, in_gpus
from giveway._store.ledger import series
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import PeriodRow
from giveway._store.ledger.series import Steps, StepTotals
from giveway._store.ledger.tables import DAY, QUARTER
from giveway._web.over_time.frame import HOUR, WEEK, Frame, Present, read_frame, steps_until

REACHES = {"hour": HOUR, "shift": 6 * HOUR, "day": DAY, "week": WEEK}
"""How far back and ahead each timeline goes, by the name that an address gives it."""

_MOST_SERIES = 8
_MOST_PERIODS = 200


class Past(NamedTuple):
    """This is the ledger's part of a timeline."""

    frame: Frame
    written_at: float
    totals: dict[str, list[StepTotals]]
    """By "tier", and by "team"."""


def read_past(ledger: Ledger, present: Present, reach: int) -> Past:
    length = QUARTER if reach <= DAY else HOUR
    steps = steps_until(present.written_at, length, reach // length + 1)
    groupings: tuple[Literal["tier", "team"], ...] = ("tier", "team")
    totals = {str(by): series.totals_by_step(ledger, present.source, steps, by) for by in groupings}
    return Past(read_frame(ledger, present, steps, totals["tier"]), present.written_at, totals)


def booked_periods(
    forecast: FleetForecast, policy: Policy, until: float, date_ahead: float
) -> list[BookedPeriod]:
    """Return the periods under way or to come. A later one is taken to get the same GPUs."""

    def periods_of(booking: BookingView) -> Iterator[BookedPeriod]:
        first = BookedPeriod(booking.period, booking.devices, booking.gpus)
        yield first
        entry = policy.reservations.get(booking.period.name)
        if entry and entry.repeat:
            # The second keeps the rounding of the clocks from giving the same period twice.
            for start, end in occurrences(entry, first.ends_at + date_ahead + 1):
                starts_at, ends_at = start - date_ahead, end - date_ahead
                later = replace(first.period, starts_at=starts_at, ends_at=ends_at)
                yield first._replace(period=later)

    periods = [
        period
        for booking in forecast.bookings
        if booking.devices
        for period in takewhile(lambda each: each.starts_at < until, periods_of(booking))
    ]
    return sorted(periods, key=lambda period: period.starts_at)


def with_ended_periods(
    periods: Sequence[BookedPeriod], recorded: Iterable[PeriodRow]
) -> list[BookedPeriod]:
    """Add the ledger's periods, but for those that are still under way."""
    first_starts = {each.period.name: each.starts_at for each in reversed(periods)}
    ended = []
    for row in recorded:
        # The second allows for the clocks, where a period begins as the one before it ends.
        if row.until < first_starts.get(row.name, math.inf) + 1:
            period = Period(row.name, row.since, row.until, row.team, row.reason)
            ended.append(BookedPeriod(period, row.devices, row.gpus))
    return sorted([*ended, *periods], key=lambda period: period.starts_at)


def listed_periods(periods: Sequence[BookedPeriod], now: float) -> list[BookedPeriod]:
    """Return as many as a page has room for, which are those nearest to now."""
    nearest = sorted(periods, key=lambda each: max(0, each.starts_at - now, now - each.ends_at))
    return sorted(nearest[:_MOST_PERIODS], key=lambda period: period.starts_at)


def build_timeline(
    past: Past,
    forecast: FleetForecast,
    periods: Sequence[BookedPeriod],
    tiers: Sequence[str],
    reach: int,
) -> Report:
    """Every series is the mean GPUs in each step. The present step is part past, part forecast."""
    frame = past.frame
    present_step = frame.steps.number - 1
    steps = frame.steps._replace(number=frame.steps.number + reach // frame.steps.length)
    ahead = steps.number - frame.steps.number
    rest_of_step = steps.starts[present_step] + steps.length - past.written_at
    seconds = [*frame.seconds[:-1], frame.seconds[-1] + rest_of_step, *[steps.length] * ahead]
    whole = Frame(steps, seconds, [*frame.gpus, *[frame.gpus[-1]] * ahead], [])
    is_exact = not forecast.left_out and forecast.placed_until >= forecast.at + reach
    runs = forecast.placed if is_exact else forecast.running

    def seconds_of(runs: Iterable[ExpectedRun]) -> list[float]:
        spans = ((max(run.starts_at, past.written_at), run.ends_at, run.gpus) for run in runs)
        return _gpu_seconds(spans, steps)

    def series_by(grouping: str) -> list[Report]:
        runs_by_name = defaultdict(list)
        for run in runs:
            runs_by_name[getattr(run, grouping)].append(run)
        amounts: dict[str, list[float]] = defaultdict(lambda: [0.0] * steps.number)
        amounts.update({name: seconds_of(its_runs) for name, its_runs in runs_by_name.items()})
        for row in past.totals[grouping]:
            amounts[row.name][row.step] += row.held
        largest = _largest(amounts, tiers if grouping == "tier" else ())
        return [{"name": name, "values": whole.means(values)} for name, values in largest]

    def booked(*, is_maintenance: bool) -> list[float | None]:
        chosen = [each for each in periods if (each.period.team is None) is is_maintenance]
        spans = _booked_spans(chosen, forecast.at)
        return [round(each / steps.length, 2) or None for each in _gpu_seconds(spans, steps)]

    estimated = None
    if not is_exact and forecast.estimated:
        # Rough starts leave out who would give way, so they may ask for more than there is.
        columns = zip(seconds_of(forecast.estimated), seconds_of(runs), strict=True)
        estimated = [
            min(wanted, max(0, whole.gpus[-1] * _part_after(past.written_at, start, steps) - held))
            for start, (wanted, held) in zip(steps.starts, columns, strict=True)
        ]
    return {
        "x": list(steps.starts),
        "step": steps.length,
        "by": {grouping: series_by(grouping) for grouping in past.totals},
        "estimated": estimated and whole.means(estimated),
        "fleet": [
            None if is_assumed or not covered else round(gpus, 2)
            for gpus, covered, is_assumed in zip(
                whole.gpus, seconds, [*frame.is_size_assumed, *[False] * ahead], strict=True
            )
        ],
        "reserved": booked(is_maintenance=False),
        "maintenance": booked(is_maintenance=True),
        "unrecorded": whole.unrecorded,
        "periods": [_period_row(period) for period in listed_periods(periods, forecast.at)],
        "more_periods": max(0, len(periods) - _MOST_PERIODS),
        "notes": list(_notes(forecast, runs, forecast.at + reach, is_exact=is_exact)),
    }


def _booked_spans(
    periods: Sequence[BookedPeriod], now: float
) -> Iterator[tuple[float, float, int]]:
    """Yield the periods' spans with their GPUs, so that no device counts twice at one time.

    The periods are in the order of their starts. Those that have ended are taken as they were
    recorded. Others can overlap, as when a node is drained ahead of its maintenance.
    """
    booked_until: dict[tuple[str, int], float] = {}
    for period in periods:
        gpus = sum(period.gpus.values())
        if period.ends_at <= now or not any(period.devices.values()):
            yield period.starts_at, period.ends_at, gpus
            continue
        devices_by_start = Counter[float]()
        for node, numbers in period.devices.items():
            for number in numbers:
                start = max(period.starts_at, booked_until.get((node, number), -math.inf))
                devices_by_start[start] += 1
                booked_until[node, number] = max(start, period.ends_at)
        for start, devices in devices_by_start.items():
            yield start, period.ends_at, gpus * devices // devices_by_start.total()


def _part_after(moment: float, start: int, steps: Steps) -> float:
    return min(max(start + steps.length - moment, 0), steps.length)


def _gpu_seconds(spans: Iterable[tuple[float, float, int]], steps: Steps) -> list[float]:
    """Add up spans, each with its thousandths of a GPU. A long one costs no more than a short."""
    changes = [0] * (steps.number + 1)
    parts = [0.0] * (steps.number + 1)
    for since, until, gpus in spans:
        for moment, change in ((since, gpus), (max(since, until), -gpus)):
            offset = min(max(moment, steps.since), steps.starts.stop) - steps.since
            index = int(offset // steps.length)
            changes[index] += change
            parts[index] -= change * (offset % steps.length)
    in_each = islice(zip(accumulate(changes), parts, strict=True), steps.number)
    return [max(0, gpus * steps.length + part) / WHOLE for gpus, part in in_each]


def _largest(
    amounts: dict[str, list[float]], order: Sequence[str]
) -> list[tuple[str, list[float]]]:
    """Keep as many series as can be told apart, in this order or by name, and sum the others."""
    names = sorted((name for name in amounts if any(amounts[name])), key=lambda n: -sum(amounts[n]))
    kept = names if len(names) <= _MOST_SERIES else names[: _MOST_SERIES - 1]
    in_order = [*(name for name in order if name in kept), *sorted(set(kept).difference(order))]
    found = [(name, amounts[name]) for name in in_order]
    if others := [amounts[name] for name in names[len(kept) :]]:
        found.append((f"{len(others):,} others", list(map(sum, zip(*others, strict=True)))))
    return found


def _period_row(booked: BookedPeriod) -> Report:
    period = booked.period
    return {
        "name": period.name,
        "team": period.team,
        "reason": period.reason,
        "from": period.starts_at,
        "to": period.ends_at,
        "gpus": in_gpus(sum(booked.gpus.values())),
    }


def _notes(
    forecast: FleetForecast, runs: Sequence[ExpectedRun], until: float, *, is_exact: bool
) -> Iterator[str]:
    """Say in what ways the forecast is only a bound, or is missing."""
    yield (
        "The forecast is a bound: it takes each job to run to its time limit, and no new job to "
        "arrive. Most jobs end sooner."
    )
    if endless := [run for run in runs if run.ends_at == math.inf and run.gpus]:
        yield (
            f"No end is known for {count_of(len(endless), 'job')} with no time limit, on "
            f"{count_of(in_gpus(sum(run.gpus for run in endless)), 'GPU')}. "
            "Such a job is drawn to the edge."
        )
    if forecast.is_slurms:
        yield "The starts of waiting jobs are Slurm's own estimates."
    elif not is_exact:
        yield (
            "There are too many jobs to follow each one this far. In the chart, the starts of "
            "waiting jobs are rough, and no running job gives way."
        )
    if is_exact:
        starting = len({run.job_id for run in runs if run.starts_at < until} & forecast.followed)
    else:
        starting = sum(run.starts_at < until for run in forecast.estimated)
    if forecast.waiting > starting:
        yield (
            f"Of {count_of(forecast.waiting, 'waiting job')}, {forecast.waiting - starting:,} "
            "would start later than this span, or at a time that cannot be told."
        )
    if forecast.held_back:
        yield f"It leaves out {count_of(forecast.held_back, 'job')} that may not start at present."
    if forecast.problem:
        yield forecast.problem
