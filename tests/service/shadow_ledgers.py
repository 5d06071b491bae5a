"""This module fills ledgers through shadow mode's own recorder, on a clock that a test moves."""

import asyncio

from giveway._cli.options.sinks import sinks_of
from giveway._engine import Engine
from giveway._policy.schema import Policy
from giveway._service.clock import Clock
from giveway._service.monitoring import DriverInfo, Monitoring
from giveway._service.shadow.recorder import ShadowRecorder
from giveway._store.ledger.rows import Verdict

NOON = 1_750_075_200  # 2025-06-16 12:00 UTC
HOUR = 3600
_LOOK_EVERY = 20


def verdict(kind, job, gpus=8, model="H100", team="vision", **fields):
    fields = {"subject": job, "user": "ann", "tier": "standard", "reason": "a reason"} | fields
    return Verdict(kind=kind, job=job, team=team, gpus={model: gpus * 1000}, **fields)


class Shadow(Clock):
    """This is one server, and its clock. It starts so many hours after NOON."""

    def __init__(self, address, at=0, source="one", measures=True, judges_order=True, **policy):
        self._now = NOON + at * HOUR
        self._measures = measures
        self._verdicts = []
        info = DriverInfo("", "", list, is_shadow=True)
        sinks = sinks_of({"database": str(address)}, None)
        self.monitoring = Monitoring(sinks, source, Engine(Policy(**policy)), self, print, info)
        self.recorder = ShadowRecorder(
            self.monitoring,
            source,
            f"Cluster {source}",
            lambda now: self._verdicts,
            judges_order=judges_order,
        )

    def now(self):
        return self._now

    def sees(self, hours, *verdicts):
        self._verdicts = verdicts
        return self._look_for(hours)

    def is_cut_off(self, hours):
        self._verdicts = None
        return self._look_for(hours)

    def sleeps(self, hours):
        self._now += hours * HOUR
        return self

    def _look_for(self, hours):
        end = self._now + hours * HOUR
        while True:
            if self._measures:
                self.monitoring.set_utilisation({})
            self.recorder.look(self._now)
            if self._now == end:
                return self
            self._now = min(end, self._now + _LOOK_EVERY)

    def writes(self):
        asyncio.run(self.recorder.write())
        return self

    def stops(self):
        asyncio.run(self.monitoring.ledger_writer.write_the_last())
        self.writes().monitoring.ledger_writer.close()


def a_day(address):
    """Write a day with every kind of verdict, and a gap from 18:00 to 20:00."""
    why = "giving way to job serving/rollout, which has a higher tier"
    urgent = verdict("sooner", "serving/rollout", team="serving", reason="in place of lab/sweep")
    sweep = verdict(
        "gave_way",
        "lab/sweep",
        team="lab",
        cause="a",
        lost=3 * HOUR,
        checkpoint="never",
        reason=why,
    )
    greedy = verdict("kept_waiting", "lab/greedy", 4, team="lab", reason="team lab is at its limit")
    notebook = verdict("idle", "vision/notebook", 2, "A100")
    prices = {"H100": 4, "A100": 1.5}
    Shadow(address, prices=prices).sees(2, urgent, sweep).sees(4, greedy, notebook).stops()
    later = Shadow(address, at=8, prices=prices).sees(10, notebook)
    later.sees(0, verdict("woke", "vision/notebook", 2, "A100")).sees(6).stops()
    return str(address)
