"""This module runs every check, and gathers the versions that a bug report needs."""

import contextlib
import os
import platform
from importlib import metadata

from msgspec import Struct

import giveway
from giveway._drivers.local.doctor import gpus, state
from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._drivers.local.doctor.limits import check_limits
from giveway._drivers.local.doctor.trial import Trials
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.host.visibility import Visibility
from giveway._protocol.client import Reply
from giveway._protocol.home import Home
from giveway._sources.nvml.reader import Nvml, NvmlReading

_PACKAGES = ("nvidia-ml-py", "pynvml", "torch", "lightning", "transformers", "deepspeed")


class Examination(Struct, frozen=True):
    """An Examination is all that `giveway doctor` found."""

    ok: bool
    """Whether no check failed."""
    versions: dict[str, str | None]
    checks: list[Check]


async def examine(home: Home, options_refusal: str | None) -> Examination:
    """Run every check. `options_refusal` says why `giveway run` could start no server."""
    server_check, status = state.check_server(home)
    policy_check, policy = state.check_policy(home, status)
    machine = Machine(None, [])
    nvml = Nvml()
    try:
        reading = await nvml.read()
        checks = [gpus.check_driver(reading, is_needed=not _is_virtual(home, status))]
        checks += await _keep_to_served_devices(machine, reading, home, status)
        slots = [slot for slot in machine.slots if slot.is_served]
        for slot in slots:
            checks += gpus.check_device(machine.slots.index(slot), slot)
        checks += gpus.check_links(machine, reading)
        held = {gpu["uuid"] for gpu in status["gpus"] if gpu["jobs"]} if status else set()
        trials = Trials(machine, nvml, held, policy.outside)
        checks += await trials.run(slots)
    finally:
        await nvml.aclose()
    checks += check_limits(home, machine, policy, status)
    checks += state.check_home(home)
    checks += state.check_options(home, options_refusal, status)
    checks += [policy_check, server_check]

    versions = {
        "giveway": giveway.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "driver": reading.driver,
        "cuda": trials.cuda_version,
        **_package_versions(),
    }
    is_ok = all(check.outcome is not Outcome.FAILED for check in checks)
    return Examination(is_ok, versions, checks)


def _is_virtual(home: Home, status: Reply | None) -> bool:
    if status:
        return bool(status["server"]["virtual"])
    remembered = state.remembered_options(home).get("virtual_gpus")
    return bool(os.environ.get("GIVEWAY_VIRTUAL_GPUS") or remembered)


async def _keep_to_served_devices(
    machine: Machine, reading: NvmlReading, home: Home, status: Reply | None
) -> list[Check]:
    """Fill the machine with the running server's devices, or those that a new one would have."""
    if status is None or status["server"]["virtual"]:
        await machine.keep_to(Visibility.of(os.environ, home), reading)
        machine.update(reading)
        return list(gpus.check_visibility(machine))
    machine.update(reading)
    devices = status["server"].get("visible_devices")
    if devices is None:
        return []
    uuids = {gpu["uuid"] for gpu in status["gpus"]}
    numbers = {gpu["index"] for gpu in status["gpus"]}
    for slot in machine.slots:
        slot.is_served = slot.position in numbers if slot.fault else slot.device in uuids
    machine.visibility = Visibility(devices)
    return list(gpus.check_visibility(machine))


def _package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
