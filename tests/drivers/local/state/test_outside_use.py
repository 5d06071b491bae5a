"""Someone who goes round Giveway is named in `why`, the log, the webhook and the report."""

import getpass
import json
import os
from types import SimpleNamespace

import pytest

from giveway._drivers.local.api.outside_use import current_reason
from giveway._drivers.local.host.external import ExternalUse
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.state.outside_use import OutsideUseRecorder
from giveway._model.reasons import Behind, ShortOfCpuOrMemory
from giveway._model.resources import UNPARTITIONED, DeviceRequest, Request, SharingMode, Task
from giveway._service.metering.meter import Meter
from tests.support import eventually
from tests.webhook_sink import WebhookSink

DAY = 86400
HELD = f"GPU 0 is held by {getpass.getuser()} outside Giveway (pid {os.getpid()})"


def test_a_user_is_named_everywhere_and_announced_once(machine, set_cards):
    def report():
        return json.loads(
            machine.giveway("report", "--since=1h", "--by=user,tier", "--json").stdout
        )

    set_cards(f"1 idle {os.getpid()}", "2 ok 0")
    with WebhookSink() as sink:
        machine.serve(gpus=None, flags=["--webhook", sink.url])
        machine.giveway("drain", "1")
        job = machine.submit("true", "--gpus 2")

        assert f"drained or failed; {HELD}" in machine.giveway("why", job.id).stdout
        sink.hears(HELD)
        machine.giveway("cancel", job.id)
        set_cards("1 ok 0", "2 ok 0")
        eventually(lambda: not machine.status()["gpus"][0]["outside"])
        set_cards(f"1 ok {os.getpid()}", "2 ok 0")
        eventually(lambda: machine.status()["gpus"][0]["outside"])
        machine.giveway("stop")
        machine.start_again()
        eventually(lambda: report()["total"]["used_hours"], report)

    assert (machine.log().count(HELD), len(sink.lines)) == (1, 1)
    [line] = report()["lines"]
    assert (line["user"], line["tier"], line["mean_wait"]) == (getpass.getuser(), "(outside)", None)
    assert line["outside_hours"] == line["held_hours"] > 0
    assert line["runs"] == 3
    machine.giveway("stop")
    assert (
        f"outside Giveway: {getpass.getuser()} (" in machine.giveway("report", "--since=1h").stdout
    )


def use_by(user, gpu=0):
    return ExternalUse(gpu, user, "lab", 1000, UNPARTITIONED)


def test_who_is_announced_when():
    said = []
    monitoring = SimpleNamespace(
        ledger_writer=SimpleNamespace(meter=Meter(0, lambda job: None)),
        clock=SimpleNamespace(now=lambda: 0),
        driver_info=SimpleNamespace(title="host"),
        announce=said.append,
    )
    journal = SimpleNamespace(store=SimpleNamespace(value_of={}.get), mark_changed=lambda _: None)
    recorder = OutsideUseRecorder(journal, Machine(2, []), monitoring)

    def announced(now, *uses):
        said.clear()
        recorder.update({use: [] for use in uses}, now)
        return [text.partition(" outside")[0] for text in said]

    assert announced(0, use_by("ada"), use_by("ada", 1)) == ["GPUs 0, 1 are held by ada"]
    assert announced(1, use_by("bo"), use_by("unknown", 1)) == ["GPU 0 is held by bo"]
    assert announced(40, use_by("bo"), use_by("unknown", 1)) == ["GPU 1 is held by an unknown user"]
    assert announced(DAY - 1, use_by("bo"), use_by("ada", 1)) == []
    assert announced(DAY + 5, use_by("bo")) == []
    assert announced(DAY + 6, use_by("bo"), use_by("ada", 1)) == ["GPU 1 is held by ada"]


@pytest.mark.parametrize(
    ("reason", "request_", "is_named"),
    [
        (Behind("1"), Request((Task(1),)), True),
        (Behind("1"), Request((Task(0),)), False),
        (Behind("1"), Request((Task(1),), models=("H100",)), False),
        (Behind("1"), Request((Task(1, device_request=DeviceRequest((SharingMode.MIG,))),)), False),
        (ShortOfCpuOrMemory(), Request((Task(1),)), False),
    ],
    ids=["any GPU", "no GPU", "another model", "a slice", "short of CPUs"],
)
def test_a_job_that_does_not_wait_for_the_card_is_not_told_of_it(reason, request_, is_named):
    external = SimpleNamespace(pids={use_by("ada"): [7]})
    loop = SimpleNamespace(date_ahead=0)
    driver = SimpleNamespace(machine=Machine(1, []), external=external, loop=loop)

    assert ("ada" in current_reason(driver, reason, 0, request_)["text"]) == is_named
