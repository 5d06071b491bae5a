"""The shipped units hold jobs to their memory and CPUs, on a kernel that this test boots."""

import json
import shlex
import sysconfig

import pytest

from tests.drivers.local.runs.virtual_machine import VirtualMachine

JOBS = "/sys/fs/cgroup/system.slice/giveway-jobs.service"
GROUP = "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)"
TAKE_128_MIB = "dd if=/dev/zero of=/dev/null bs=128M count=1 status=none"


@pytest.fixture
def linux(tmp_path):
    with VirtualMachine(tmp_path, "enforce_limits: true\n") as linux:
        linux.await_boot()
        yield linux


def start_server(linux, verb):
    linux.run(f"systemctl {verb} giveway")
    is_up = "[ $(systemctl show --value -p NRestarts giveway) = 0 ]"
    linux.run(f"until [ -S /var/lib/giveway/server.sock ]; do sleep 1; {is_up} || exit; done")


def run(options, script):
    return f"giveway run {options} -- sh -c {shlex.quote(script)}"


@pytest.mark.slow
def test_limits_hold_across_a_restart_of_the_unit(linux):
    start_server(linux, "start")
    assert "/vda" in linux.run("cat /proc/swaps")
    # It takes too much only once the server that started it has gone.
    hungry = f"until [ -e go ]; do sleep 1; done; {TAKE_128_MIB}; echo survived"
    linux.run(run("-d --memory 64M", hungry))
    # Reading from a disk fills the cache, which is neither fatal nor part of its peak.
    modest = f"{TAKE_128_MIB}; head -c 300M /dev/vda >/dev/null"
    linux.run(run("-d --memory 200M", modest))
    busy = f"until grep -q 'nr_throttled [1-9]' {GROUP}/cpu.stat; do :; done"
    done = linux.run(run("--cpus 0.2", f"{busy}; cat {GROUP}/cpu.max; echo $OMP_NUM_THREADS"))
    assert done.endswith("20000 100000\n1\n")

    linux.run("systemctl daemon-reload")
    start_server(linux, "restart")
    linux.run("touch go")

    code, output = linux.attempt("giveway wait 1")
    assert code == 137
    assert "killed for using more than its 64 MiB of memory" in output
    assert "survived" not in linux.run("cat /var/lib/giveway/jobs/1/attempt-1/output")
    linux.run("giveway wait 2")
    status = json.loads(linux.run("giveway status --json"))
    peaks = {job["id"]: job["peak_memory_mib"] for job in status["jobs"]}
    assert 64 <= peaks["1"] < 80
    assert 128 <= peaks["2"] < 150
    assert not [problem for problem in status["problems"] if "enforce_limits" in problem]
    assert linux.run(f"ls -d {JOBS}/*/") == f"{JOBS}/keeper/\n"
    assert linux.run("systemctl is-active giveway giveway-jobs") == "active\nactive\n"


@pytest.mark.slow
def test_limits_hold_without_the_units(linux):
    code = f"""
import os, pathlib, subprocess
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.device_filter import close_devices
from giveway._drivers.local.runs.cgroups import Limits
from giveway._protocol.home import Home
limits = Limits(Home(pathlib.Path("/var/state")), Machine(1, []), lambda: True)
assert limits.problems() == []
group = limits.confine("job", [], memory=64, cpu=1500).group
close_devices(pathlib.Path(group), [(1, 7)])
script = "echo 0 > cgroup.procs; cat cpu.max; head -c 1 /dev/full; exec {TAKE_128_MIB}"
print(subprocess.run(["sh", "-c", script], cwd=group).returncode)
limits.release("job")
"""

    output = linux.run(shlex.join([f"{sysconfig.get_path('scripts')}/python", "-c", code]))

    quota, refusal, exit_code = output.splitlines()
    assert (quota, exit_code) == ("150000 100000", "-9")
    assert refusal.endswith("Operation not permitted")
    assert "giveway" not in linux.run("ls /sys/fs/cgroup")
