"""This module puts the use of GPUs outside Giveway in the ledger, and says who it is."""

from collections.abc import Mapping

from giveway._drivers.local.host.external import UNKNOWN_USER, ExternalUse, describe_uses
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.state.journal import Journal
from giveway._model.job import Checkpointing
from giveway._model.reasons import Exited
from giveway._service.monitoring import Monitoring
from giveway._store.ledger.rows import EXTERNAL_TIER, Ending, Run
from giveway._store.records import KeyValue

_NAMED_AT_KEY = "outside-users-named-at"
_NAME_AGAIN_AFTER = 86400.0
_UNKNOWN_FOR_AT_LEAST = 30.0
"""A job that has just ended can look like an unknown user's process, for a few seconds."""
_MAX_SAMPLE_SECONDS = 5.0


class OutsideUseRecorder:
    """This meters each outside use as a run, and announces each user at most once a day."""

    def __init__(self, journal: Journal, machine: Machine, monitoring: Monitoring) -> None:
        self._journal = journal
        self._machine = machine
        self._monitoring = monitoring
        self._meter = monitoring.ledger_writer.meter
        self._runs: dict[ExternalUse, Run] = {}
        self._measured_at = monitoring.clock.now()
        self._present: set[str] = set()
        """The users who took a device at the last update."""
        self._named_at: dict[str, float] = journal.store.value_of(_NAMED_AT_KEY) or {}
        """When each user was last announced. It is stored, so that a restart repeats nothing."""

    def update(self, uses: Mapping[ExternalUse, list[int]], now: float) -> None:
        """Take note of the present uses, each with its processes."""
        self._measure(now)
        for use in self._runs.keys() - uses.keys():
            ending = Ending(Exited().kind, "its processes left the GPU")
            self._meter.ended(self._runs.pop(use).key, now, ending)
        for use in uses.keys() - self._runs.keys():
            self._runs[use] = self._run_of(use, now)
            self._meter.began(self._runs[use])

        present = {
            use.user
            for use, run in self._runs.items()
            if use.user != UNKNOWN_USER.name or now - run.started_at >= _UNKNOWN_FOR_AT_LEAST
        }
        for user in sorted(present - self._present):
            self._announce(user, uses, now)
        self._present = present

    def _run_of(self, use: ExternalUse, now: float) -> Run:
        return Run(
            key=f"{use.job_id} {now:.6f}",
            job=use.job_id,
            kin=use.user,
            team=use.team,
            user=use.user,
            tier=EXTERNAL_TIER,
            gpus={self._machine.slots[use.slot_number].model: use.share},
            node=self._monitoring.driver_info.title,
            attempt=1,
            checkpoint=str(Checkpointing()),
            submitted_at=now,
            waited=None,
            started_at=now,
            cards=[use.slot_number],
        )

    def _measure(self, now: float) -> None:
        since = max(self._measured_at, now - _MAX_SAMPLE_SECONDS)
        self._measured_at = now
        for use, run in self._runs.items():
            reading = self._machine.slots[use.slot_number].reading
            if reading and reading.utilisation is not None:
                self._meter.measured(run.key, since, now, reading.utilisation)

    def _announce(self, user: str, uses: Mapping[ExternalUse, list[int]], now: float) -> None:
        recent = {name: at for name, at in self._named_at.items() if now - at < _NAME_AGAIN_AFTER}
        if user in recent:
            return
        self._named_at = recent | {user: now}
        self._journal.mark_changed(KeyValue(_NAMED_AT_KEY, self._named_at))
        [held] = describe_uses({use: pids for use, pids in uses.items() if use.user == user})
        self._monitoring.announce(f"{held}. No job is given a GPU that is held in this way.")
