"""This module suggests guarantees from what each team has used."""

import math
from collections import defaultdict

from msgspec.structs import replace

from giveway._drivers.replay.outcome import actual_runs, measured_period
from giveway._drivers.replay.step_function import StepFunction
from giveway._protocol.units import count_of, show_duration
from giveway._sources.records import FleetSpec, History
from giveway.whatif._inputs import peak_gpus
from giveway.whatif._quotas.draft import Draft, check_size

_QUANTILE = 0.75


def suggest_guarantees(history: History, fleet: FleetSpec | None) -> Draft:
    """Guarantee each team its usual use. With no fleet, they must fit the history's peak."""
    draft = Draft()
    since, until = _period_of_use(history)
    jobs = count_of(len(history.records), "job")
    draft.sources.append(f"a history of {jobs}, measured over {show_duration(until - since)}")
    draft.comments.append("Each guarantee covers the team's use for three quarters of the time.")

    guarantees = _usual_use(history, (since, until))
    total = sum(guarantees.values())
    capacity = fleet.gpus if fleet else math.ceil(peak_gpus(history))
    if total > capacity:
        which = "of the fleet" if fleet else "that were in use at the peak"
        draft.comments.append(
            f"They added up to {total:,}, and were scaled down to the {capacity:,} GPUs {which}."
        )
        guarantees = scale_down(guarantees, capacity)

    for team in sorted(guarantees, key=lambda team: (-guarantees[team], team)):
        draft.teams[team] = {"guarantee": guarantees[team]}
    if history.skipped.all():
        draft.comments.append(f"Left out: {history.skipped}.")
    draft.comments += [f"Note: {note}" for note in history.notes]
    draft.comments.append(
        "Any team may protect all its jobs. Before you enforce this, add "
        "'team_defaults: {protected: 0}', and give a cap to the teams that have critical work."
    )
    return draft


def _period_of_use(history: History) -> tuple[float, float]:
    """Return when the jobs really ran. After long waits, that is not when they arrived."""
    as_started = [
        record if record.start is None else replace(record, submit=record.start)
        for record in history.records
    ]
    as_started.sort(key=lambda record: record.submit)
    return measured_period(as_started, is_excerpt=history.is_excerpt)


def _usual_use(history: History, period: tuple[float, float]) -> dict[str, int]:
    """Return the GPUs that each team stayed within for `_QUANTILE` of the time."""
    spans_by_team: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    # As in a replay, a team may be spelt both Vision and vision.
    spellings: dict[str, str] = {}
    for record in history.records:
        team = spellings.setdefault(record.metadata.team.casefold(), record.metadata.team)
        spans = [(start, end, record.request.gpus) for start, end in actual_runs(record)]
        spans_by_team[team] += spans
    check_size(teams=len(spans_by_team))
    return {
        team: math.ceil(StepFunction.of_spans(spans).quantile(_QUANTILE, *period))
        for team, spans in spans_by_team.items()
    }


def scale_down(guarantees: dict[str, int], capacity: int) -> dict[str, int]:
    """Scale in proportion to whole GPUs, by the method of largest remainders."""
    total = sum(guarantees.values())
    scaled = {team: gpus * capacity // total for team, gpus in guarantees.items()}
    remainders = {team: gpus * capacity % total for team, gpus in guarantees.items()}
    left_over = capacity - sum(scaled.values())
    for team in sorted(remainders, key=lambda team: -remainders[team])[:left_over]:
        scaled[team] += 1
    return scaled
