"""This module holds each run to its memory, CPUs and GPUs, in a cgroup v2 group of its own.

The server makes the group, and the run's supervisor puts the job in it and removes it afterwards.
Nothing about a group is stored, since its name follows from the run's.
"""

import asyncio
import contextlib
import functools
import os
import signal
import time
import zlib
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import psutil

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.device_filter import close_devices
from giveway._drivers.local.runs.device_numbers import UnknownDevice, devices_to_close
from giveway._model.resources import WHOLE
from giveway._protocol.home import Home

VARIABLE = "GIVEWAY_CGROUP"
"""It names a group that has been delegated to the server, as /proc/PID/cgroup would."""
GAP_OPENING = "the policy sets enforce_limits, but "

_CPU_PERIOD = 100_000
_MIN_CPU_QUOTA = 1000
_TRIAL_LASTS = 60.0
_POLL_INTERVAL = 0.1


class Unenforced(StrEnum):
    """A Unenforced is something that a server cannot enforce."""

    MEMORY = "--memory is not enforced"
    SWAP = "a job can go past its --memory by swapping"
    CPUS = "--cpus is not enforced"
    GPUS = "a job can open GPUs that it was not given"


class Confinement(NamedTuple):
    """This is what holds for one run."""

    group: str | None = None
    memory: int | None = None
    """Its limit in MiB."""
    cpu: int | None = None
    """Its limit in thousandths of a CPU."""
    has_only_its_gpus: bool = False


class _Unavailable(Exception):
    """Something cannot be enforced. The message completes "because"."""


class Limits:
    """Limits makes and removes groups, and knows what could not be enforced in them, and why."""

    def __init__(self, home: Home, machine: Machine, is_on: Callable[[], bool]) -> None:
        self._machine = machine
        self._is_on = is_on
        self._delegated = os.environ.get(VARIABLE, "").strip("/")
        self._own_name = own_group_name(home)
        self._gaps: dict[str, dict[Unenforced, str]] = {}
        """The cause of each gap, by the name of the group that has it."""
        self._trial_gaps: dict[Unenforced, str] = {}
        self._next_trial = 0.0

    def confine(self, name: str, devices: list[str], memory: int = 0, cpu: int = 0) -> Confinement:
        """Make a group that enforces as much as it can. An amount of 0 is not limited."""
        if not self._is_on():
            return Confinement()
        gaps = self._gaps[name] = {}
        has_gpus = bool(self._machine.slots) and not self._machine.virtual
        group = None
        with _noting(
            gaps, Unenforced.MEMORY, Unenforced.CPUS, *([Unenforced.GPUS] if has_gpus else [])
        ):
            group = self._make_group(name)
        if group is None:
            return Confinement()
        with _noting(gaps, Unenforced.MEMORY):
            self._enable("memory", group)
            if memory:
                _write(group / "memory.max", memory << 20)
                # A job with a process missing would more often hang on its GPUs than fail.
                _write(group / "memory.oom.group", 1)
                with _noting(gaps, Unenforced.SWAP):
                    _forbid_swap(group)
        with _noting(gaps, Unenforced.CPUS):
            if cpu:
                self._enable("cpu", group)
                quota = max(cpu * _CPU_PERIOD // WHOLE, _MIN_CPU_QUOTA)
                _write(group / "cpu.max", f"{quota} {_CPU_PERIOD}")
        if has_gpus:
            with _noting(gaps, Unenforced.GPUS):
                self._close_other_gpus(group, devices)
        return Confinement(
            str(group),
            memory if memory and Unenforced.MEMORY not in gaps else None,
            cpu if cpu and Unenforced.CPUS not in gaps else None,
            has_gpus and Unenforced.GPUS not in gaps,
        )

    def closes_other_gpus(self, name: str) -> bool:
        """Say whether a group is kept to its GPUs. An earlier server's is if a new one is."""
        if Unenforced.GPUS in self._gaps.get(name, self._trial_gaps):
            return False
        with contextlib.suppress(_Unavailable):
            return (self._parent() / name).is_dir()
        return False

    def release(self, name: str) -> None:
        """Remove a group that has no processes, if there is one, whatever the policy is by now."""
        self._gaps.pop(name, None)
        with contextlib.suppress(_Unavailable):
            parent = self._parent()
            for group in [parent / name] if self._delegated else [parent / name, parent]:
                with contextlib.suppress(OSError):
                    group.rmdir()

    async def kill_members(self, name: str) -> bool:
        """Kill a group's processes, and wait until they have gone. Return whether it had any."""
        had_any = False
        with contextlib.suppress(_Unavailable, OSError):
            while members := _members_of(self._parent() / name):
                had_any = True
                for pid in members:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                await asyncio.sleep(_POLL_INTERVAL)
        return had_any

    def problems(self) -> list[str]:
        """Say what is not enforced for a new job, or for one that runs, and why."""
        if not self._is_on():
            return []
        if time.monotonic() >= self._next_trial:
            self._trial_gaps = self._try_a_group()
            self._next_trial = time.monotonic() + _TRIAL_LASTS
        causes = {gap: cause for gaps in self._gaps.values() for gap, cause in gaps.items()}
        by_cause: dict[str, list[Unenforced]] = {}
        for gap, cause in (causes | self._trial_gaps).items():
            by_cause.setdefault(cause, []).append(gap)
        return [
            f"{GAP_OPENING}{' and '.join(sorted(gaps))}, because {cause}."
            for cause, gaps in by_cause.items()
        ]

    def _try_a_group(self) -> dict[Unenforced, str]:
        name = "trial"
        slots = self._machine.slots
        devices = [slot.device for slot in slots if slot.capacity.size and not slot.fault]
        self.confine(name, devices, memory=1, cpu=WHOLE)
        gaps = self._gaps[name]
        self.release(name)
        return gaps

    def _parent(self) -> Path:
        if os.geteuid() != 0:
            raise _Unavailable("the server does not run as root")
        return _hierarchy() / (self._delegated or self._own_name)

    def _make_group(self, name: str) -> Path:
        parent = self._parent()
        if self._delegated and not parent.is_dir():
            raise _Unavailable(
                f"{VARIABLE} names {parent}, which does not exist. Under systemd, install and "
                "start giveway-jobs.service"
            )
        group = parent / name
        # One that an earlier try left may have other limits.
        with contextlib.suppress(OSError):
            group.rmdir()
        if not self._delegated:
            _make_readable_folder(parent, exist_ok=True)
        _make_readable_folder(group, exist_ok=False)
        return group

    def _enable(self, controller: str, group: Path) -> None:
        """Hand a controller down to the group, from the highest one that the server may change."""
        parent = group.parent
        for each in [parent] if self._delegated else [parent.parent, parent]:
            if controller in (each / "cgroup.subtree_control").read_text().split():
                continue
            if controller not in (each / "cgroup.controllers").read_text().split():
                raise _Unavailable(_why_missing(controller, each))
            if each == parent:
                _move_members_aside(parent)
            _write(each / "cgroup.subtree_control", f"+{controller}")

    def _close_other_gpus(self, group: Path, devices: list[str]) -> None:
        try:
            close_devices(group, devices_to_close(self._machine, devices))
        except UnknownDevice as error:
            raise _Unavailable(str(error)) from None
        except OSError as error:
            cause = f"the kernel refuses the BPF program that closes them ({error.strerror})"
            raise _Unavailable(cause) from None


def own_group_name(home: Home) -> str:
    """Name the group that a server keeps while anything runs, if none is delegated to it."""
    return f"giveway-{zlib.crc32(os.fsencode(home.path.resolve())):08x}"


@contextlib.contextmanager
def _noting(gaps: dict[Unenforced, str], *affected: Unenforced) -> Iterator[None]:
    """Note a failure as the cause of these gaps, and go on."""
    try:
        yield
    except _Unavailable as error:
        gaps.update(dict.fromkeys(affected, str(error)))
    except OSError as error:
        gaps.update(dict.fromkeys(affected, f"{error.filename} is not usable ({error.strerror})"))


@functools.cache
def _hierarchy() -> Path:
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype == "cgroup2":
            return Path(mount.mountpoint)
    raise _Unavailable("cgroup v2 is not mounted")


def _make_readable_folder(group: Path, *, exist_ok: bool) -> None:
    group.mkdir(exist_ok=exist_ok)
    group.chmod(0o755)  # Java, Ray and joblib size themselves by their group's limits.


def _why_missing(controller: str, group: Path) -> str:
    if controller in (_hierarchy() / "cgroup.controllers").read_text().split():
        return f"the {controller} controller is not delegated to {group}"
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if controller in line.split(":")[1].split(","):
            return f"this machine gives the {controller} controller to cgroup v1, and not to v2"
    return f"this kernel or container offers no {controller} controller"


def _move_members_aside(group: Path) -> None:
    """Empty a group, since one that hands controllers down may have no processes of its own."""
    for pid in _members_of(group):
        _make_readable_folder(group / "keeper", exist_ok=True)
        with contextlib.suppress(ProcessLookupError):
            _write(group / "keeper/cgroup.procs", pid)


def _forbid_swap(group: Path) -> None:
    if (group / "memory.swap.max").exists():
        _write(group / "memory.swap.max", 0)
    elif psutil.swap_memory().total:
        raise _Unavailable("the kernel does not count swap. Boot it with swapaccount=1")


def _members_of(group: Path) -> list[int]:
    # A process of another PID namespace is listed as 0, which would mean the caller.
    return [pid for pid in map(int, (group / "cgroup.procs").read_text().split()) if pid]


def _write(path: Path, value: object) -> None:
    try:
        with open(path, "r+b", buffering=0) as file:
            file.write(str(value).encode())
    except OSError as error:
        error.filename = str(path)
        raise
