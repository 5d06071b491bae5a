"""Real control groups close stand-in GPUs, on whatever cgroup v2 this machine has.

The device files have NVIDIA's numbers and no driver behind them. So one that the kernel lets a job
open fails with ENXIO, and one that is closed to it fails sooner, with EPERM.
"""

import json
import os
import stat
from pathlib import Path
from unittest import mock

import psutil
import pytest

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.cgroups import Confinement, Limits
from tests.drivers.local.harness import QUICK, is_alive, until
from tests.drivers.local.runs.groups import groups_in, remove_group, remove_groups_of
from tests.support import eventually, lacking

ENFORCING = f"{QUICK}enforce_limits: true\n"
LIMITS = "from giveway._drivers.local.runs import device_filter, device_numbers, cgroups\n"

MINORS = {0x10: 2, 0x1A: 0, 0x2B: 1}
"""The minor number of the GPU on each bus. They are not in the order of nvidia-smi."""
CAPS_MAJOR = 240
CAPS = {
    "monitor": 2,
    **{f"gpu1/gi{gi}/access": 138 + 9 * gi for gi in (1, 2, 3)},
    **{f"gpu1/gi{gi}/ci0/access": 139 + 9 * gi for gi in (1, 2, 3)},
}
CONTROL_FILES = {"nvidiactl": (195, 255), "nvidia-modeset": (195, 254), "nvidia-uvm": (241, 0)}
ALWAYS_OPEN = {*CONTROL_FILES, "monitor"}

LIST_OPEN_FILES = (
    'for name in $(ls dev); do (: < dev/$name) 2>&1 | grep -q "not permitted" || echo $name; done'
)
PRINT_GROUP = "sed -n 's/^0:://p' /proc/self/cgroup"


@pytest.fixture
def hierarchy(as_root):
    mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    mount = next(mounts, None)
    if not (mount and os.access(mount.mountpoint, os.W_OK)):
        lacking("a cgroup v2 hierarchy that root may write to")
    return Path(mount.mountpoint)


@pytest.fixture
def delegated(machine, hierarchy):
    """The group in which the server makes its own, as under systemd."""
    group = hierarchy / machine.folder.name
    group.mkdir()
    machine.environment["GIVEWAY_CGROUP"] = f"/{group.name}"
    yield group
    machine.clear_away()
    remove_group(group)


@pytest.fixture
def gpus(machine, set_cards, delegated):
    """Two whole GPUs and one with three MIG slices, with their files in /proc and /dev."""
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("the stand-in device files would open this machine's real GPUs")
    set_cards(f"{0x10} ok 0", f"{0x1A} ok 0", f"{0x2B} mig 0")
    proc = machine.folder / "proc"
    files = {
        "devices": f"Character devices:\n{CAPS_MAJOR} nvidia-caps\n242 nvidia-caps-imex-channels\n",
        "driver/nvidia-caps/mig-minors": "".join(f"{name} {n}\n" for name, n in CAPS.items()),
    }
    for bus, minor in MINORS.items():
        text = f"Model: \t\t Stand-in\nGPU UUID: \t GPU-{bus}\nDevice Minor: \t {minor}\n"
        files[f"driver/nvidia/gpus/0000:{bus:02x}:00.0/information"] = text
    for name, text in files.items():
        (proc / name).parent.mkdir(parents=True, exist_ok=True)
        (proc / name).write_text(text)
    machine.server_patch = f"{LIMITS}device_numbers.PROC = device_numbers.Path({str(proc)!r})\n"

    devices = CONTROL_FILES | {f"nvidia{minor}": (195, minor) for minor in MINORS.values()}
    for name, minor in CAPS.items():
        devices[name.removesuffix("/access").replace("/", "-")] = (CAPS_MAJOR, minor)
    if os.statvfs(machine.work).f_flag & os.ST_NODEV:
        lacking("a temporary folder in which device files work")
    (machine.work / "dev").mkdir()
    for name, numbers in devices.items():
        path = machine.work / "dev" / name
        os.mknod(path, stat.S_IFCHR, os.makedev(*numbers))
        path.chmod(0o666)
    return proc


def opened_by(job):
    assert job.exit_code() == 0
    return set(job.output().split())


def gaps(machine):
    return [text for text in machine.status()["problems"] if "enforce_limits" in text]


def doctor_on_limits(machine):
    checks = json.loads(machine.attempt("doctor", "--json").stdout)["checks"]
    return [(check["outcome"], check["found"]) for check in checks if check["kind"] == "limits"]


def test_job_can_open_only_the_gpus_that_it_was_given(machine, gpus):
    machine.serve(gpus=None, policy=ENFORCING)
    whole = "--gpu-model 'Stand-in A'"
    show = "echo $CUDA_VISIBLE_DEVICES $GIVEWAY_GPU_UUIDS"

    both = machine.submit(f"{LIST_OPEN_FILES}; {show}", f"--gpus 2 {whole}")
    assert opened_by(both) == {*ALWAYS_OPEN, *caps(), "nvidia0", "nvidia2", "0,1", "GPU-16,GPU-26"}

    machine.giveway("drain", "0")
    second = machine.submit(f"{LIST_OPEN_FILES}; {show}", whole, user="nobody")
    assert opened_by(second) == {*ALWAYS_OPEN, *caps(), "nvidia0", "0", "GPU-26"}

    none = machine.submit(LIST_OPEN_FILES, "--gpus 0")
    assert opened_by(none) == {*ALWAYS_OPEN, *caps()}

    # Docker's daemon is outside the group, so to it the job's GPU is not number 0.
    assert opened_by(machine.submit("echo $CUDA_VISIBLE_DEVICES # docker run", whole)) == {"GPU-26"}
    assert not any("GPUs" in gap for gap in gaps(machine))


def caps():
    """A slice's files are of no use without its GPU's, so only jobs on that GPU lose them."""
    return {f"gpu1-gi{gi}{part}" for gi in (1, 2, 3) for part in ("", "-ci0")}


def test_job_on_a_slice_cannot_open_the_other_slices(machine, gpus):
    machine.serve(gpus=None, policy=ENFORCING)

    job = machine.submit(f"{LIST_OPEN_FILES}; echo $CUDA_VISIBLE_DEVICES", "--mig 1g.10gb")

    assert opened_by(job) == {*ALWAYS_OPEN, "nvidia1", "gpu1-gi2", "gpu1-gi2-ci0", "MIG-43-2"}


def test_hook_can_open_no_gpu(machine, gpus, delegated):
    machine.serve(gpus=None, policy=ENFORCING)
    (machine.work / "hook").write_text(LIST_OPEN_FILES)

    machine.submit("true", "--on-exit 'sh hook'")

    log = machine.home.run_folder("1", 1) / "hooks.log"
    printed, _, _ = eventually(lambda: log.exists() and log.read_text()).partition("giveway:")
    assert set(printed.split()) == ALWAYS_OPEN | caps()
    assert not groups_in(delegated)


def test_gpus_stay_closed_across_a_restart_and_the_group_then_goes(machine, gpus, delegated):
    machine.serve(gpus=None, policy=ENFORCING)
    job = machine.submit(f"echo $$ > pid; {until('go')}; {LIST_OPEN_FILES}", "--gpus 0")
    pid = machine.pid_in("pid")

    machine.kill_server()
    machine.start_again()

    assert str(pid) in (delegated / "job-1-attempt-1/cgroup.procs").read_text().split()
    machine.release()
    assert opened_by(job) == ALWAYS_OPEN | caps()
    assert not groups_in(delegated)


def test_nothing_is_left_of_a_run_whose_supervisor_was_killed(machine, delegated):
    machine.serve(policy=ENFORCING)
    # With no environment, only its group shows whose it is.
    script = "echo $PPID > supervisor; exec env -i sh -c 'echo $$ > pid; exec sleep 1000'"
    job = machine.submit(script, "--no-requeue")
    pid = machine.pid_in("pid")

    psutil.Process(machine.pid_in("supervisor")).kill()

    job.exit_code()
    assert not is_alive(pid)
    assert not groups_in(delegated)


def test_server_with_no_delegated_group_makes_one_and_follows_the_policy(
    machine, hierarchy, request
):
    request.addfinalizer(lambda: remove_groups_of(machine.home))
    # Handing controllers down from the top of the hierarchy is not this test's to do.
    machine.server_patch = f"{LIMITS}cgroups.Limits._enable = lambda *_: None"
    machine.serve(policy=ENFORCING)
    script = f"{PRINT_GROUP}; grep -qx $$ {hierarchy}$({PRINT_GROUP})/cgroup.procs"

    group = Path(machine.giveway("run", "sh", "-c", script, user="nobody").stdout.strip())

    assert group.match("/giveway-*/job-1-attempt-1")
    assert not (hierarchy / group.parent.name).exists()
    machine.policy.write_text(ENFORCING.replace("true", "false"))
    eventually(lambda: "job-" not in machine.giveway("run", "sh", "-c", PRINT_GROUP).stdout)
    assert not gaps(machine)
    assert not doctor_on_limits(machine)


def test_missing_controllers_are_named(machine, delegated):
    (delegated / "inner").mkdir()  # Nothing has been handed down to this one.
    machine.environment["GIVEWAY_CGROUP"] += "/inner"
    machine.serve(policy=ENFORCING)

    memory, cpus = gaps(machine)

    assert "--memory is not enforced, because " in memory
    assert "memory controller" in memory
    assert "--cpus is not enforced, because " in cpus
    assert "cpu controller" in cpus
    found = doctor_on_limits(machine)
    assert [
        (outcome, f"the policy sets enforce_limits, but {text}.") for outcome, text in found
    ] == [
        ("warning", memory),
        ("warning", cpus),
    ]
    done = machine.giveway("run", "--memory", "1G", "--cpus", "1", "sh", "-c", PRINT_GROUP)
    assert done.stdout.endswith("/inner/job-1-attempt-1\n")
    machine.giveway("stop")
    machine.server.wait()
    assert doctor_on_limits(machine) == found


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("device_numbers.PROC /= 'none'", "does not say which device file each GPU has"),
        ("device_filter._PROG_TYPE_CGROUP_DEVICE = 999", "the kernel refuses the BPF program"),
        ("cgroups.os.environ['GIVEWAY_CGROUP'] += '/none'", "/none, which does not exist"),
    ],
)
def test_gpus_that_cannot_be_closed_keep_their_numbers(machine, gpus, set_cards, patch, cause):
    set_cards(f"{0x10} ok 0", f"{0x1A} ok 0")
    machine.server_patch += patch
    machine.serve(gpus=None, policy=ENFORCING).giveway("drain", "0")

    job = machine.submit(f"{LIST_OPEN_FILES}; echo $CUDA_VISIBLE_DEVICES")

    assert {"nvidia0", "nvidia2", "1"} <= opened_by(job)
    [gap] = [gap for gap in gaps(machine) if "a job can open GPUs that it was not given" in gap]
    assert cause in gap


def test_only_a_kill_at_the_jobs_own_limit_is_put_down_to_it(machine):
    """Plain files stand in for the controllers. test_limits_under_systemd.py has real ones."""
    group = machine.work
    settings = ("memory.max", "memory.swap.max", "memory.oom.group", "cpu.max")
    for name in settings:
        (group / name).touch()
    machine.server_patch = (
        f"{LIMITS}cgroups.Limits._make_group = lambda *_: cgroups.Path({str(group)!r})\n"
        "cgroups.Limits._enable = lambda *_: None"
    )
    machine.serve(policy=ENFORCING)
    script = r"echo $OMP_NUM_THREADS; printf 'oom %s\noom_kill 1\n' $0 > memory.events; kill -9 $$"
    command = ("run", "--memory", "1G", "--cpus", "1.5", "sh", "-c", script)
    machine.environment.pop("OMP_NUM_THREADS", None)

    at_its_limit = machine.attempt(*command, "1")
    at_the_machines = machine.attempt(*command, "0")

    written = [(group / name).read_text() for name in settings]
    assert written == [str(1 << 30), "0", "1", "150000 100000"]
    assert (at_its_limit.returncode, at_its_limit.stdout) == (137, "2\n")
    assert "killed for using more than its 1 GiB of memory" in at_its_limit.stderr
    assert "killed by SIGKILL" in at_the_machines.stderr
    assert doctor_on_limits(machine) == [("ok", "jobs are held to --memory and --cpus")]


def test_server_that_is_not_root_says_so(machine):
    limits = Limits(machine.home, Machine(2, []), lambda: True)

    with mock.patch("os.geteuid", return_value=1000):
        assert limits.confine("job", ["virtual-0"], memory=100) == Confinement()
        [gap] = limits.problems()

    assert "--cpus is not enforced and --memory is not enforced" in gap
    assert gap.endswith("because the server does not run as root.")
