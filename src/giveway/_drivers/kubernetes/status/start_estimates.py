"""Each waiting pod's place in line and estimated start, for `why` to read."""

import msgspec

from giveway._drivers.kubernetes.driver import Driver
from giveway._kube.stored.status import StartEstimates, key_of
from giveway._model.events import Submitted
from giveway._service.start_estimates import estimate_starts

# They share a ConfigMap with the status.
_MOST_ENTRIES = 4000
_WORTH_TELLING_AFTER = 5.0


def is_too_soon(driver: Driver) -> bool:
    """A forecast slows the scheduler, and pods that have only just come may be bound by then."""
    births = [member.born_at for member in driver.roster.pending]
    return bool(births) and driver.clock.now() - min(births) < _WORTH_TELLING_AFTER


async def outlooks_of(driver: Driver) -> str:
    told = driver.briefing.told.items()
    keys = {
        job_id: [key_of(member.pod.metadata.uid) for member in picture.members]
        + [job_id] * (picture.needs is not None)
        for job_id, picture in told
        if isinstance(picture.event, Submitted)
    }
    outlooks = StartEstimates()
    if keys:
        made = await estimate_starts(driver.engine, driver.clock.now(), keys)
        outlooks.waiting = len(made.places)
        for job_id, place in made.places.items():
            start = made.estimates[job_id].start_at if job_id in keys else None
            for key in keys.get(job_id, [])[: _MOST_ENTRIES - len(outlooks.of)]:
                outlooks.of[key] = (place, None if start is None else round(start))
    return msgspec.json.encode(outlooks).decode()
