"""A fault in the rules must end in an error that tells what happened, and not in a hang."""

import pytest

from giveway._engine import Engine
from giveway._engine.base.job_info import JobInfo
from giveway._engine.cycle import Cycle
from giveway._engine.loop_guard import EngineLoop
from giveway._engine.preemption import bounds, candidates
from giveway._model import events
from giveway._model.reasons import PreemptionReason
from tests.engine.harness import Cluster


def test_jobs_that_take_each_others_place_for_ever_are_an_error(monkeypatch):
    cluster = Cluster().add_nodes(1, gpus=8).guarantee(a=8, b=8)
    engine = Engine(cluster.engine.policy)
    jobs = [cluster.make(team, 8, tier="critical").job for team in "ab"]
    monkeypatch.setattr(candidates, "reason_by_rank", lambda *_: PreemptionReason.TIER)
    monkeypatch.setattr(bounds, "_outranked", lambda every, _: every.rank >= 0)
    monkeypatch.setattr(JobInfo, "never_a_victim", False)

    with pytest.raises(EngineLoop) as raised:
        engine.handle(0, [events.NodeChanged(cluster.nodes["n0"]), *map(events.Submitted, jobs)])

    assert "Submitted(job=Job(id='b2'" in str(raised.value)
    assert "job a1: nominated -> waiting" in str(raised.value)


def test_rounds_that_change_nothing_for_ever_are_an_error(monkeypatch):
    engine = Engine(Cluster().engine.policy)
    monkeypatch.setattr(Cycle, "_start_nominated_jobs", lambda _: True)

    with pytest.raises(EngineLoop, match="did not come to an end"):
        engine.handle(0)
