"""Who gains and who loses, between two courses of the same jobs."""

import numpy as np
from msgspec import Struct

from giveway._drivers.replay.metrics import Groups, delay_stats
from giveway._drivers.replay.scenario import TraceJob
from giveway._drivers.replay.step_function import Numbers
from giveway._model.resources import WHOLE

NOTICED_S = 60
_WORST_LISTED = 5


class Change(Struct):
    """Means are of the jobs that finish. `stranded` ones finished only before."""

    jobs: int
    sooner: int
    later: int
    stranded: int
    mean_before_s: float
    mean_after_s: float


class Loser(Struct):
    job: str
    team: str
    tier: str
    gpus: float
    before_s: float
    after_s: float


class Changes(Struct):
    all: Change
    by_tier: dict[str, Change]
    by_size: dict[str, Change]
    by_team: dict[str, Change]
    worst: list[Loser]


def _change(before: Numbers, after: Numbers) -> Change:
    means = (spread.mean if spread else 0.0 for spread in map(delay_stats, (before, after)))
    return Change(
        len(before),
        int(np.count_nonzero(before - after > NOTICED_S)),
        int(np.count_nonzero(after - before > NOTICED_S)),
        int(np.count_nonzero(np.isnan(after) & ~np.isnan(before))),
        *means,
    )


def changes_of(
    before: Numbers, after: Numbers, groups: dict[str, Groups], jobs: list[TraceJob]
) -> Changes:
    def by(kind: str) -> dict[str, Change]:
        return {name: _change(before[own], after[own]) for name, own in groups[kind].items()}

    def loser(at: int) -> Loser:
        job, delays = jobs[at].job, (round(float(each[at]), 1) for each in (before, after))
        return Loser(job.id, job.team, jobs[at].tier, job.request.gpus / WHOLE, *delays)

    lost = np.nan_to_num(after - before)
    worst = [
        loser(at) for at in np.argsort(-lost, kind="stable")[:_WORST_LISTED] if lost[at] > NOTICED_S
    ]
    return Changes(_change(before, after), by("tier"), by("size"), by("team"), worst)
