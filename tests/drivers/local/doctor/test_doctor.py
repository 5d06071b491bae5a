"""The doctor finds each fault of the stand-in's cards, and of the machine's own state."""

import json
import os
import shutil
import signal
import types

import psutil
import pytest

from giveway._cli.main import main
from giveway._drivers.local.doctor import state
from giveway._protocol.home import Home
from giveway._sources.cuda import reader as cuda
from giveway._store.database import open_database
from giveway._store.ledger.connection import Ledger


@pytest.fixture
def doctor(machine, set_variables, monkeypatch, capsys):
    """Return a function that runs the doctor, and returns its lines for each kind and GPU."""
    set_variables(GIVEWAY_HOME=machine.home.path)
    monkeypatch.delenv("GIVEWAY_VIRTUAL_GPUS", raising=False)

    def doctor():
        exit_code = main(["doctor", "--json"])
        report = json.loads(capsys.readouterr().out)
        outcomes = [check["outcome"] for check in report["checks"]]
        assert (exit_code, report["ok"]) == ((1, False) if "failed" in outcomes else (0, True))
        lines = {}
        for check in report["checks"]:
            assert bool(check["advice"]) == (check["outcome"] in ("warning", "failed"))
            subject = check["kind"] if check["gpu"] is None else (check["kind"], check["gpu"])
            lines[subject] = f"{check['outcome']}: {check['found']}. {check['advice']}"
        return lines

    return doctor


def assert_says(line, outcome, *phrases):
    assert line.startswith(f"{outcome}: "), line
    for phrase in phrases:
        assert phrase in line


def test_a_sound_machine_passes_and_is_left_as_it_was(machine, set_cuda_cards):
    set_cuda_cards("16 ok 0", "18 ok 0", "200 mig 0")

    output = machine.giveway("doctor").stdout

    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "driver 580.95.05, cuda 12.8, nvidia-ml-py " in output
    assert {
        "ok GPU 1 card Stand-in A, GPU-018abcde, 80 GiB, 0% busy",
        "ok GPU 4 card Stand-in H100 MIG 1g.10gb, MIG-200abcde, 9.5 GiB, a slice of GPU 2",
        "ok links NVLink joins GPUs 0,1",
        "ok GPU 5 job a job given it sees it, and no other",
        "ok GPU 1 processes a trial process is listed, with 416 MiB",
        "ok job a job given all 2 whole GPUs sees them, and no other",
    } <= set(lines)
    assert lines[-1].startswith("No check failed")
    assert not machine.home.path.exists()


def test_each_fault_of_a_card_is_found(doctor, set_cuda_cards):
    set_cuda_cards(
        "1 ok 0 mode=2",
        "2 ok 0 bad_bytes=1",
        "3 ok 0 cuMemAlloc_v2=2",
        "4 ok 0 mode=3 pid_offset=1000000",
        "5 ok 0 nvmlDeviceGetComputeRunningProcesses_v3=3 nvmlDeviceGetUtilizationRates=3",
        f"6 ok {os.getpid()} nvmlDeviceGetMemoryInfo=3 cuMemAlloc_v2=2",
        "7 mig 0 nvmlDeviceGetMigDeviceHandleByIndex=4",
        "16 ok 0 links=1",
        "17 ok 0 nvmlDeviceGetHandleByIndex_v2=4",
        "18 ok 0",
        "19 lost 0",
    )

    lines = doctor()

    assert_says(lines["card", 0], "failed", "Prohibited", "nvidia-smi -i 0 -c DEFAULT")
    assert_says(lines["job", 1], "failed", "did not return what was written", "Xid")
    assert_says(lines["job", 2], "failed", "cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY", "fuser")
    assert_says(lines["card", 3], "warning", "admits one process")
    assert_says(lines["processes", 3], "warning", "another PID namespace", "--pid=host")
    assert_says(lines["card", 4], "warning", "never flagged as idle")
    assert_says(lines["processes", 4], "warning", "refuses to list")
    assert_says(lines["card", 5], "warning", "does not report its memory")
    assert_says(lines["job", 5], "ok")
    assert_says(lines["processes", 5], "skipped", f"in use by pid {os.getpid()}")
    assert_says(lines["card", 6], "warning", "no slice", "mig-plan")
    assert_says(lines["links", 3], "warning", "0 live NVLinks")
    assert_says(lines["card", 8], "failed", "Insufficient Permissions", "/dev/nvidia*")
    assert_says(lines["card", 10], "failed", "GPU is lost", "restart the machine")


def test_a_job_that_would_see_other_cards_is_a_failure(doctor, set_cuda_cards, set_variables):
    set_cuda_cards("1 ok 0", "2 ok 0")
    set_variables(STAND_IN_CUDA_IGNORES=1, CUDA_VISIBLE_DEVICES="1,5")

    lines = doctor()

    assert_says(lines["job", 1], "failed", "a job given it sees GPU 0, GPU 1", "bug report")
    assert_says(lines["visible"], "warning", "'5' names no single GPU")
    assert ("job", 0) not in lines


@pytest.mark.parametrize(
    ("variables", "subject", "phrase"),
    [
        ({"STAND_IN_NVML_INIT": 9}, "driver", "modprobe nvidia"),
        ({"STAND_IN_NVML_INIT": 12}, "driver", "Install NVIDIA's driver"),
        ({"STAND_IN_NVML_INIT": 18}, "driver", "upgraded while it was loaded"),
        ({"STAND_IN_DRIVER": "535.54.03"}, "driver", "535.104 or later"),
        ({"STAND_IN_DRIVER": "470.256.02"}, "driver", "535.104 or later"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "visible", "leaves it 0 GPUs of 1"),
        ({"STAND_IN_CUDA_INIT": 802}, ("job", 0), "nvidia-fabricmanager"),
        ({"STAND_IN_CUDA_INIT": 999}, ("job", 0), "modprobe nvidia_uvm"),
        ({"STAND_IN_CUDA_INIT": "crash"}, ("job", 0), "the process that calls CUDA died"),
    ],
    ids=str,
)
def test_each_fault_of_a_driver_is_found(
    doctor, set_cuda_cards, set_variables, variables, subject, phrase
):
    set_cuda_cards("1 ok 0")
    set_variables(**variables)

    assert_says(doctor()[subject], "failed", phrase)


def test_a_driver_that_hangs_does_not_hang_the_doctor(
    doctor, set_cuda_cards, set_variables, monkeypatch
):
    set_cuda_cards("1 ok 0")
    set_variables(STAND_IN_CUDA_INIT="hang")
    monkeypatch.setattr(cuda, "ANSWER_WITHIN", 0.3)

    assert_says(doctor()["job", 0], "failed", "did not answer within 0.3 s")


def test_having_no_card_is_a_failure_unless_virtual_ones_are_meant(doctor, set_cards, monkeypatch):
    set_cards()
    assert_says(doctor()["driver"], "failed", "0 GPUs", "lspci")

    monkeypatch.setenv("GIVEWAY_VIRTUAL_GPUS", "4")
    assert_says(doctor()["driver"], "warning")


def test_a_servers_cards_are_checked_and_no_secret_is_shown(
    machine, doctor, set_cuda_cards, monkeypatch
):
    set_cuda_cards("1 ok 0", "2 ok 0")
    secrets = {"GIVEWAY_WEBHOOK": "http://127.0.0.1:1/hush", "TOKEN": "hush"}
    machine.environment |= secrets | {"CUDA_VISIBLE_DEVICES": "1"}
    machine.serve(gpus=None).hold("--name hush", name="hush").prints("holding")
    machine.policy.write_text("default_tier: hush")

    printed = machine.attempt("doctor")
    lines = doctor()

    assert printed.returncode == 1
    assert "hush" not in printed.stdout + printed.stderr + str(lines)
    assert ("card", 0) not in lines
    assert_says(lines["processes", 1], "skipped", "in use by a job")
    assert_says(lines["policy"], "failed", f"giveway check {machine.policy}")
    assert "serves 1 GPU" in lines["server"]

    monkeypatch.setattr(state, "ANSWER_WITHIN", 0.1)
    machine.server.send_signal(signal.SIGSTOP)
    assert_says(doctor()["server"], "failed", "kill -CONT")
    machine.kill_server()
    machine.home.shared_marker.unlink(missing_ok=True)  # Root's server is a shared one.
    assert_says(doctor()["server"], "warning", "did not stop in order")


def outcomes_in(path):
    return {check.kind: check.outcome for check in state.check_home(Home(path))}


def test_a_home_that_cannot_be_used_is_a_failure(tmp_path):
    (tmp_path / "file").touch()
    assert outcomes_in(tmp_path / "file" / "home")["home"] == "failed"

    (tmp_path / "server.lock").mkdir()
    assert outcomes_in(tmp_path)["home"] == "failed"
    (tmp_path / "server.lock").rmdir()

    tmp_path.chmod(0o1777)
    assert outcomes_in(tmp_path)["home"] == "failed"


@pytest.mark.parametrize(("name", "kind"), [("giveway.db", "database"), ("ledger.db", "ledger")])
def test_a_damaged_database_is_a_failure_and_is_not_touched(tmp_path, name, kind):
    (tmp_path / name).write_text("not a database" * 100)

    assert outcomes_in(tmp_path)[kind] == "failed"
    assert os.listdir(tmp_path) == [name]

    (tmp_path / f"{name}-wal").touch()  # A crash leaves it.
    assert outcomes_in(tmp_path)[kind] == "failed"


def test_an_open_database_is_checked_and_fails_if_it_is_of_a_newer_version(tmp_path):
    engine = open_database(tmp_path / "giveway.db")
    ledger = Ledger(str(tmp_path / "ledger.db"))
    with ledger.writing():
        pass
    assert {"database": "ok", "ledger": "ok"}.items() <= outcomes_in(tmp_path).items()

    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    assert outcomes_in(tmp_path)["database"] == "failed"
    engine.dispose()
    ledger.close()


@pytest.mark.parametrize(
    ("options", "gpus", "cause"),
    [
        ("{", "4", "options.json is damaged"),
        ('{"database": 5}', "4", "options.json is damaged"),
        ('{"webhook": "secret"}', "4", "--webhook is not a URL"),
        ("{}", "four", "GIVEWAY_VIRTUAL_GPUS"),
    ],
)
def test_options_that_start_no_server_fail(doctor, machine, monkeypatch, options, gpus, cause):
    machine.home.path.mkdir(mode=0o700)
    machine.home.options.write_text(options)
    monkeypatch.setenv("GIVEWAY_VIRTUAL_GPUS", gpus)

    lines = doctor()

    assert_says(lines["options"], "failed", cause)
    assert "secret" not in lines["options"]
    assert "set GIVEWAY_VIRTUAL_GPUS" not in lines["driver"]


def test_a_shared_server_that_is_down_is_a_failure(tmp_path):
    (tmp_path / "shared").touch()

    check, _ = state.check_server(Home(tmp_path))

    assert (check.outcome, check.advice[:12]) == ("failed", "As root, run")


@pytest.mark.parametrize(("free", "outcome"), [(1 << 20, "failed"), (1 << 30, "warning")])
def test_a_full_disk_and_a_network_one_are_reported(tmp_path, monkeypatch, free, outcome):
    mount = types.SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))

    assert outcomes_in(tmp_path / "home") == {"home": "warning", "disk": outcome}
