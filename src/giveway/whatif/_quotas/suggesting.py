"""Guarantees from what teams have used."""

import math
from collections import defaultdict

from giveway._drivers.replay.outcome import actual_runs, measured_period
from giveway._drivers.replay.step_function import StepFunction
from giveway._sources.records import FleetSpec, History
from giveway.whatif._inputs import peak_gpus
from giveway.whatif._quotas.draft import Draft, check_size

_PART_OF_THE_TIME = 0.75


def suggested(history: History, fleet: FleetSpec | None) -> Draft:
    spans: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for record in history.records:
        spans[record.metadata.team] += [(*run, record.request.gpus) for run in actual_runs(record)]
    check_size(teams=len(spans))
    period = measured_period(history)
    wanted = {
        team: math.ceil(StepFunction.of_spans(own).quantile(_PART_OF_THE_TIME, *period))
        for team, own in spans.items()
    }
    gpus = fleet.gpus if fleet else math.ceil(peak_gpus(history))
    draft, total = Draft(), sum(wanted.values())
    draft.sources.append(f"a history of {len(history.records):,} jobs")
    draft.remarks.append("Each guarantee covers what the team held for three quarters of the time.")
    if total > gpus:
        of_what = "of the fleet" if fleet else "that were ever held at once"
        draft.remarks.append(
            f"They came to {total:,}, and were cut to the {gpus:,} GPUs {of_what}."
        )
        wanted = _apportioned(wanted, gpus)
    for team in sorted(wanted, key=lambda team: (-wanted[team], team)):
        draft.teams[team] = {"guarantee": wanted[team]}
    if history.skipped.all():
        draft.remarks.append(f"Left out: {history.skipped}.")
    return draft


def _apportioned(wanted: dict[str, int], gpus: int) -> dict[str, int]:
    """In proportion. What rounding leaves goes to the largest remainders."""
    total = sum(wanted.values())
    shares = {team: divmod(own * gpus, total) for team, own in wanted.items()}
    left = gpus - sum(whole for whole, _ in shares.values())
    lucky = set(sorted(shares, key=lambda team: -shares[team][1])[:left])
    return {team: whole + (team in lucky) for team, (whole, _) in shares.items()}
