"""This module makes verdicts from the engine's jobs, and follows those that would be reclaimed."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from giveway._engine import Engine, JobView
from giveway._service.monitoring import Monitoring
from giveway._service.reports import gpus_of_binding
from giveway._store.ledger.rows import Verdict, VerdictKind


def verdict_on(
    engine: Engine, view: JobView, kind: VerdictKind, subject: str, reason: str
) -> Verdict:
    """Return a verdict about the GPUs that a job has in the engine, or is nominated for."""
    gpus = Counter[str]()
    for binding in view.placement:
        for model, amount in gpus_of_binding(binding, engine.node(binding.node)):
            gpus[model] += amount
    job = view.job
    return Verdict(
        kind=kind.value,
        subject=subject,
        job=job.id,
        team=job.team,
        user=job.user,
        tier=view.tier,
        gpus=dict(+gpus),
        reason=reason,
    )


class _Reclaim(NamedTuple):
    """This says which run would have been reclaimed, why, and when its grace would have ended."""

    subject: str
    reason: str
    at: float


class IdleRuns:
    """These are the runs that would have been reclaimed, and really go on.

    Their GPUs count as taken back only while they are measured to be idle still.
    """

    def __init__(self, monitoring: Monitoring, subject_of: Callable[[str], str | None]) -> None:
        """`subject_of` takes a job's id, and names its present run if it has one."""
        self._monitoring = monitoring
        self._subject_of = subject_of
        self._reclaims: dict[str, _Reclaim] = {}

    def note_reclaim(self, job_id: str, reason: str, at: float) -> None:
        known = self._reclaims.get(job_id)
        if (subject := self._subject_of(job_id)) and not (known and known.subject == subject):
            self._reclaims[job_id] = _Reclaim(subject, reason, at)

    def verdicts(self, now: float) -> Iterator[Verdict]:
        engine = self._monitoring.engine
        uses = self._monitoring.utilisation
        for job_id, (subject, reason, at) in list(self._reclaims.items()):
            view = engine.job(job_id)
            if view is None or self._subject_of(job_id) != subject:
                del self._reclaims[job_id]
            elif view.idle:
                if now >= at:
                    yield verdict_on(engine, view, VerdictKind.IDLE, subject, reason)
            elif uses.get(job_id, 0) >= engine.policy.idle.below:
                del self._reclaims[job_id]
                if now >= at:
                    yield verdict_on(engine, view, VerdictKind.WOKE, subject, reason)
