"""This module polls the controller, and asks less often while it is slow or absent."""

import asyncio
import logging
import time
from collections.abc import Collection
from functools import partial

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import Poll, read_poll
from giveway._drivers.slurm.rights import read_rights
from giveway._policy.schema import Policy
from giveway._service.worker_thread import WorkerThread
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError

log = logging.getLogger(__name__)

_PAUSE_PER_SECOND_OF_WORK = 5
_LONGEST_BACK_OFF = 8
"""In intervals."""


class Poller:
    """The Poller gives the driver each whole poll, and nothing of one that failed."""

    def __init__(self, cluster: Cluster, driver: SlurmDriver, interval: float) -> None:
        self._cluster = cluster
        self._driver = driver
        self._interval = interval
        self._worker = WorkerThread("poll")

    async def run(self) -> None:
        """Poll until cancelled, the first time after one interval."""
        intervals = 1
        pause = self._interval
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            try:
                await self.poll()
                intervals = 1
            except SlurmError as error:
                self._note_failure(error)
                intervals = min(2 * intervals, _LONGEST_BACK_OFF)
            worked = (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK
            longest = self._interval * _LONGEST_BACK_OFF
            pause = min(max(self._interval * intervals, worked), longest)

    async def poll(self) -> None:
        """Make one whole poll. Raises SlurmError."""
        driver = self._driver
        read = partial(self._read, driver.engine.policy, list(driver.jobs.known))
        poll = await self._worker.call(read)
        if driver.problem:
            log.info("Slurm answers again")
        driver.take_poll(poll)

    def _read(self, policy: Policy, were_running: Collection[str]) -> Poll:
        poll = read_poll(self._cluster, policy)
        # Slurm lists a job for some minutes after its end, so one that is gone may be hidden.
        if any(job_id not in poll.running and job_id not in poll.others for job_id in were_running):
            read_rights(self._cluster).require_sight()
        return poll

    def _note_failure(self, error: SlurmError) -> None:
        problem = f"Slurm cannot be read, so no job counts as idle or as ended for now: {error}"
        if problem != self._driver.problem:
            log.warning("%s", problem)
        self._driver.problem = problem
