"""The live loop, in process, with a driver that only notes what is asked of it."""

import asyncio
import contextlib

import pytest

from giveway._model.decisions import GiveNotice, Start
from giveway._model.events import NodeChanged, Spent, Submitted
from giveway._model.job import Job
from giveway._model.resources import Device, Node, Request, Task
from giveway._policy.schema import CalendarEntry
from giveway._service import loop as loop_module
from giveway._service.loop import LiveLoop
from giveway._service.policy_file import PolicyFile

NODE = NodeChanged(Node("n0", (Device("H100"),) * 2))
TWO_TIERS = "tiers: {high: {}, low: {}}\ndefault_tier: high\n"
ONE_TIER = "tiers: {high: {}}\ndefault_tier: high\n"


class ManualClock:
    """This clock moves only when a test sets it."""

    time = 1000.0
    ahead = 0.0

    def date_ahead(self):
        return self.ahead

    def now(self):
        return self.time


class TinyDriver:
    """This is the smallest driver that the loop can run."""

    def __init__(self, policy_file=None):
        self.clock = ManualClock()
        self.loop = LiveLoop(self, policy_file or PolicyFile(None), self.clock)
        self.ready = True
        self.gathered = []
        self.wake_at = None
        self.tiers = {}
        self.calls = []
        self.decisions = []
        self.policies = []
        self.saved_policies = []
        self.saved_states = []

    def is_ready(self):
        return self.ready

    def take_events(self, now):
        self.calls.append("take_events")
        events = self.gathered
        self.gathered = []
        return events

    def apply_decisions(self, decisions, now):
        self.calls.append("apply_decisions")
        self.decisions += decisions

    def finish_step(self):
        self.calls.append("finish_step")

    def next_wake(self):
        wake_at = self.wake_at
        self.wake_at = None
        return wake_at

    def tiers_in_use(self):
        return self.tiers

    def set_policy(self, policy):
        self.policies.append(policy)

    def save_policy(self, policy_file):
        self.saved_policies.append(policy_file.text)

    def save_state(self, state):
        self.calls.append("save_state")
        self.saved_states.append(state)

    def started(self):
        return [decision.job_id for decision in self.decisions if isinstance(decision, Start)]


def submitted(job_id, tier="standard", **fields):
    request = Request((Task(1),))
    return Submitted(
        Job(id=job_id, team="a", user="u", tier=tier, request=request, submitted_at=0, **fields)
    )


def scenario(test):
    """Run an async test, which gets a folder of its own."""

    def run(tmp_path):
        asyncio.run(test(tmp_path))

    return run


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(loop_module, "_POLL_POLICY_EVERY", 0.001)


@contextlib.asynccontextmanager
async def running(driver):
    task = asyncio.create_task(driver.loop.run())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def after_some_polls(driver):
    polls = []
    # Each poll looks at the date.
    date_ahead = driver.clock.date_ahead
    driver.clock.date_ahead = lambda: polls.append(None) or date_ahead()
    await until(lambda: len(polls) >= 5)


def policy_file_with(folder, text):
    (folder / "policy.yaml").write_text(text)
    return PolicyFile(folder / "policy.yaml")


@scenario
async def test_a_step_is_over_when_it_returns(folder):
    driver = TinyDriver()
    driver.gathered = [NODE]

    driver.loop.step([submitted("1")])

    assert driver.started() == ["1"]
    assert driver.calls == ["take_events", "apply_decisions", "finish_step"]


@scenario
async def test_events_posted_together_are_decided_in_one_step(folder):
    driver = TinyDriver()
    async with running(driver):
        for event in (NODE, submitted("1"), submitted("2")):
            driver.loop.post([event])
        await after_some_polls(driver)

    assert driver.started() == ["1", "2"]
    assert driver.loop.steps == 1


@scenario
async def test_nothing_is_decided_or_lost_while_the_driver_is_behind(folder):
    driver = TinyDriver()
    driver.ready = False
    async with running(driver):
        driver.loop.post([NODE])
        driver.loop.step([submitted("1")])
        await after_some_polls(driver)
        assert driver.calls == []

        driver.ready = True
        driver.loop.wakeup.set()
        await until(driver.started)


@scenario
async def test_the_engines_timer_brings_a_step(folder):
    driver = TinyDriver()
    async with running(driver):
        driver.loop.step([NODE, submitted("1", time_limit=0.01)])
        driver.clock.time += 1
        await until(lambda: any(isinstance(decision, GiveNotice) for decision in driver.decisions))


@scenario
async def test_the_drivers_timer_brings_a_step(folder):
    driver = TinyDriver()
    driver.wake_at = driver.clock.now()
    async with running(driver):
        driver.loop.step()
        await after_some_polls(driver)

    assert driver.loop.steps == 2


@scenario
async def test_a_changed_policy_waits_until_no_job_needs_the_tier_that_it_drops(folder):
    policy_file = policy_file_with(folder, TWO_TIERS)
    driver = TinyDriver(policy_file)
    driver.tiers = {"1": "low"}
    async with running(driver):
        driver.loop.step([NODE])
        policy_file.path.write_text(ONE_TIER)
        await until(lambda: policy_file.problem)
        assert "low" in policy_file.problem
        assert driver.saved_policies == [TWO_TIERS]
        assert driver.loop.engine.policy.tier("low")

        driver.tiers = {}
        await until(lambda: driver.policies)

    assert policy_file.problem is None
    assert driver.saved_policies == [TWO_TIERS, ONE_TIER]
    assert not driver.loop.engine.policy.tier("low")


@scenario
async def test_a_bad_policy_leaves_the_last_good_one_even_across_a_restart(folder):
    policy_file = policy_file_with(folder, TWO_TIERS)
    driver = TinyDriver(policy_file)
    async with running(driver):
        driver.loop.step([NODE])
        policy_file.path.write_text("tiers: 7")
        await until(lambda: policy_file.problem)

    restarted = TinyDriver(PolicyFile(policy_file.path, last_good=driver.saved_policies[-1]))

    assert driver.policies == []
    assert restarted.loop.engine.policy == driver.loop.engine.policy
    assert restarted.loop.policy_file.problem


@scenario
async def test_the_state_is_saved_every_minute_and_at_the_end(folder):
    driver = TinyDriver()
    async with running(driver):
        driver.loop.step([NODE])
        driver.clock.time = 1059
        await after_some_polls(driver)
        driver.clock.time = 1060
        await after_some_polls(driver)
        driver.clock.time = 1070
        driver.loop.close()
        driver.loop.step([submitted("1")])

    assert [state.at for state in driver.saved_states] == [1060, 1070]
    assert driver.started() == []


@scenario
async def test_an_engine_that_has_not_stepped_does_not_overwrite_the_stored_state(folder):
    driver = TinyDriver()
    driver.clock.time += 3600
    async with running(driver):
        await after_some_polls(driver)
        driver.loop.close()

    assert driver.saved_states == []


@scenario
async def test_urgent_state_is_saved_within_its_step(folder):
    driver = TinyDriver(policy_file_with(folder, "teams: {a: {budget: {gpu_hours: 10}}}"))

    driver.loop.step([NODE, Spent({"a": {"H100": 11}})])

    assert driver.calls[-2:] == ["save_state", "finish_step"]
    driver.loop.step()
    assert [state.spent for state in driver.saved_states] == [{"a": {"H100": 11}}]


@scenario
async def test_an_engine_that_fails_ends_the_loop_though_the_caller_swallows_the_error(folder):
    driver = TinyDriver()
    async with running(driver) as task:
        driver.loop.step([NODE])
        with pytest.raises(AttributeError):
            driver.loop.step(["not an event"])
        driver.loop.step([submitted("1")])
        driver.loop.close()
        await until(task.done)

    assert task.exception().subgroup(AttributeError)
    assert driver.started() == []
    assert driver.saved_states == []


def during_maintenance(ahead):
    """Return a driver whose job waits for maintenance that ends at the date 6000."""
    driver = TinyDriver()
    driver.clock.ahead = ahead
    driver.loop.set_drains({"drain 1": CalendarEntry(start=5000, duration=1000)})
    driver.loop.step([NODE, submitted("1")])
    assert driver.started() == []
    return driver


@scenario
async def test_the_calendar_follows_a_date_that_is_set(tmp_path):
    driver = during_maintenance(ahead=4500)
    (booking,) = driver.loop.calendar()
    assert (booking["starts_at"], booking["ends_at"], booking["has_begun"]) == (5000, 6000, True)

    async with running(driver):
        await after_some_polls(driver)
        driver.clock.ahead = 5500
        await until(driver.started)


@scenario
async def test_what_fell_due_during_a_suspend_is_done_at_once(tmp_path):
    driver = during_maintenance(ahead=4500)

    async with running(driver):
        await after_some_polls(driver)
        driver.clock.time += 600
        await until(driver.started)


def test_a_job_in_the_way_is_logged_once(caplog):
    async def test():
        driver = TinyDriver()
        driver.loop.step([NODE, submitted("1", tier="critical")])
        driver.loop.set_drains({"drain 1": CalendarEntry(start=10**6)})
        driver.loop.step()
        async with running(driver):
            for _ in range(2):
                driver.clock.time += 10
                await after_some_polls(driver)

    asyncio.run(test())
    assert caplog.text.count("maintenance 'drain 1' has job 1 in its way") == 1
