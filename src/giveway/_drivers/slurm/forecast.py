"""This module says what Slurm itself expects: its time limits, estimates and reservations."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import islice

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import Poll
from giveway._drivers.slurm.translate import tier_of
from giveway._model.calendar import BookingView, Period
from giveway._model.resources import WHOLE
from giveway._policy.slurm import team_of_account, team_of_job
from giveway._service.fleet_forecast import ExpectedRun, FleetForecast
from giveway._service.worker_thread import WorkerThread
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError
from giveway._slurm.jobs import Job
from giveway._slurm.reservations import Reservation

_POLLS_BETWEEN_LOOKS = 2


class Forecaster:
    """This goes by the last poll, and asks Slurm for the reservations."""

    def __init__(self, cluster: Cluster, driver: SlurmDriver) -> None:
        self._cluster = cluster
        self._driver = driver
        self._others: dict[str, Job] = {}
        self._worker = WorkerThread("reservations")
        driver.poll_listeners.append(self._take_poll)

    def _take_poll(self, poll: Poll) -> None:
        self._others = poll.others

    async def follow_reservations(
        self, record: Callable[[list[BookingView]], None], interval: float
    ) -> None:
        """Slurm forgets a reservation that has ended, so each is recorded while it lasts."""
        while True:
            if not self._driver.problem:
                with contextlib.suppress(SlurmError):  # The timeline says why it has none.
                    reservations = await self._worker.call(self._cluster.reservations)
                    record(list(map(self._booking, reservations)))
            await asyncio.sleep(interval * _POLLS_BETWEEN_LOOKS)

    async def forecast(self, until: float) -> FleetForecast:
        problem = None
        try:
            reservations = await self._worker.call(self._cluster.reservations)
        except SlurmError as error:
            reservations = []
            problem = f"Slurm's reservations cannot be read: {error}"
        now = self._driver.clock.now()
        waiting = [job for job in self._others.values() if job.is_pending]
        running = self._running(now)
        return FleetForecast(
            at=now,
            running=running,
            estimated=self._estimated(waiting, now, until),
            waiting=sum(job.tasks for job in waiting),
            placed=running,
            placed_until=now,
            bookings=[self._booking(each) for each in reservations],
            is_slurms=True,
            problem=problem,
        )

    def _running(self, now: float) -> list[ExpectedRun]:
        runs = []
        for view in self._driver.engine.jobs():
            job = view.job
            if known := self._driver.jobs.known.get(job.id):
                record = known.record
                # Slurm gives a job with no time limit an end, a year away.
                ends_at = max(record.end, now) if record.end and record.time_limit else math.inf
                times = record.start or now, ends_at
                runs.append(
                    ExpectedRun(
                        job.id, job.team, view.tier, view.gpus, *times, view.placement, True
                    )
                )
        return runs

    def _estimated(self, waiting: list[Job], now: float, until: float) -> list[ExpectedRun]:
        """The estimate for what is left of an array is that of its next task alone."""
        team = cache(partial(team_of_job, self._driver.engine.policy))
        tier = cache(partial(tier_of, self._driver.engine.policy))
        return [
            ExpectedRun(
                job.id,
                team(job.account, job.user),
                tier(job.qos, job.partition),
                job.tres.gpus * WHOLE,
                starts_at=max(job.start, now),
                ends_at=max(job.start, now) + (job.time_limit or math.inf),
            )
            for job in waiting
            if job.start and job.start < until
        ]

    def _booking(self, reservation: Reservation) -> BookingView:
        """Slurm does not say which GPUs a part of a node has, so the first ones stand for them."""
        nodes = list(filter(None, map(self._driver.nodes.get, reservation.nodes)))
        most = max((len(node.devices) for node in nodes), default=0)
        in_turn = ((node, n) for n in range(most) for node in nodes if n < len(node.devices))
        devices: dict[str, tuple[int, ...]] = {}
        gpus = Counter[str]()
        for node, number in islice(in_turn, reservation.gpus):
            devices[node.name] = (*devices.get(node.name, ()), number)
            gpus[node.devices[number].model] += WHOLE
        team = None
        if not reservation.is_maintenance:
            policy = self._driver.engine.policy
            accounts = filter(None, reservation.accounts.split(","))
            teams = ", ".join(team_of_account(policy, account) for account in accounts)
            team = teams or reservation.users or reservation.name
        period = Period(reservation.name, reservation.start, reservation.end, team)
        return BookingView(period, devices, dict(gpus), 0, {}, {}, (), (), ())
