"""This module estimates each waiting pod's place in the queue and its start, for `giveway why`."""

from typing import TypeVar

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._kube.stored.status import StartEstimates, key_of
from giveway._model.events import Submitted
from giveway._service.monitoring import Monitoring
from giveway._service.start_estimates import estimate_starts

# The estimates share a ConfigMap with the status.
_MAX_ENTRIES = 8000
_MAX_SENTENCES = 300
_WORTH_ESTIMATING_AFTER = 5.0

T = TypeVar("T")


def is_too_soon(driver: KubernetesDriver) -> bool:
    """Say whether every pending pod is new. It may soon be bound, and a forecast is costly."""
    oldest = min((info.created_at for info in driver.pods.pending), default=None)
    return oldest is not None and driver.clock.now() - oldest < _WORTH_ESTIMATING_AFTER


async def make_estimates(driver: KubernetesDriver, monitoring: Monitoring) -> StartEstimates:
    """Run a forecast, and return what is to be published."""
    waiting = {
        job_id: desired
        for job_id, desired in driver.jobs.known.items()
        if isinstance(desired.event, Submitted)
    }
    estimates = StartEstimates()
    if waiting:
        past_waits = monitoring.ledger_writer.recent_waits
        made = await estimate_starts(driver.engine, driver.clock.now(), waiting, (), past_waits)
        estimates.waiting = len(made.places)
        for job_id, place in made.places.items():
            room = _MAX_ENTRIES - len(estimates.of)
            if not room:
                break
            if job_id not in waiting:
                continue
            estimate = made.estimate_of(job_id)
            if estimate.is_rough:
                estimates.rough_from = estimates.rough_from or place
            start_at = None if estimate.start_at is None else round(estimate.start_at)
            for key in _keys_of(waiting[job_id])[:room]:
                estimates.of[key] = (place, start_at)
            _add_place(estimates.like_jobs, estimate.like_jobs, place)
            _add_place(estimates.deadlines, made.verdict_on(job_id), place)
    return estimates


def _add_place(sentences: list[tuple[T, list[int]]], sentence: T | None, place: int) -> None:
    """Many jobs are told the same, so each sentence is published once."""
    if sentence is None:
        return
    places = next((places for known, places in sentences if known == sentence), None)
    if places is not None:
        places.append(place)
    elif len(sentences) < _MAX_SENTENCES:
        sentences.append((sentence, [place]))


def _keys_of(desired: PodJob) -> list[str]:
    """Return the keys by which a job can be looked up: one for each pod, and a gang's id."""
    keys = [key_of(info.pod.metadata.uid) for info in desired.pods]
    if desired.core_size is not None:
        keys.append(desired.job.id)
    return keys
