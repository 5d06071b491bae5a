"""This module checks the server, and the folder, disk and policy that it depends on."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

import giveway
from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._policy.load import load_policy
from giveway._policy.schema import Policy
from giveway._protocol.client import NoServer, Reply, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, unit_installed
from giveway._protocol.run_files import read_json
from giveway._protocol.units import count_of, show_memory
from giveway._service.home_lock import check_ownership
from giveway._store import database
from giveway._store.ledger import connection as ledger

ANSWER_WITHIN = 15.0

_FULL_MIB = 100
_LOW_MIB = 5 * 1024
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.ssh", "9p")
_MOVE_HOME = "Set GIVEWAY_HOME to a folder of your own on a local disk."


def check_server(home: Home) -> tuple[Check, Reply | None]:
    """Return the check, and the server's status if it gave one."""
    try:
        status = ask(home, "status", ANSWER_WITHIN)
    except NoServer as no_server:
        return _check_absent_server(home, crashed=no_server.crashed), None
    except UserError as error:
        return Check("server", Outcome.FAILED, "it gives no answer", _as_advice(error)), None

    server = status["server"]
    gpus = count_of(server["gpus"], "virtual GPU" if server["virtual"] else "GPU")
    audience = "shared" if server["shared"] else "private"
    found = f"a {audience} one of version {server['version']} serves {gpus}"
    if server["version"] != giveway.__version__:
        advice = "Restart it, to run this version. Its jobs keep running."
        return Check("server", Outcome.WARNING, found, advice), status
    if status["problems"]:
        found += f", and has {count_of(len(status['problems']), 'warning')}"
        return Check("server", Outcome.WARNING, found, "See: giveway status"), status
    return Check("server", Outcome.OK, found), status


def _as_advice(error: UserError) -> str:
    message = str(error)
    return message[0].upper() + message[1:]


def _check_absent_server(home: Home, *, crashed: bool) -> Check:
    if home.is_shared or unit_installed():
        command = "systemctl start giveway" if unit_installed() else "giveway serve"
        found = "this machine's shared one is not running"
        return Check("server", Outcome.FAILED, found, f"As root, run: {command}")
    if crashed:
        advice = f"'giveway run' starts another. {home.log} may say what happened."
        return Check("server", Outcome.WARNING, "the last one did not stop in order", advice)
    return Check("server", Outcome.OK, "none is running, which is usual until a job is submitted")


def check_home(home: Home) -> Iterator[Check]:
    """Check the state folder, its disk and its databases."""
    nearest = next(path for path in (home.path, *home.path.parents) if os.path.exists(path))
    yield _check_folder(home, nearest)
    yield _check_disk(nearest)
    if home.is_shared and os.geteuid() != 0:
        return  # Only root can read them.
    if os.path.exists(home.database):
        fault = database.find_fault(home.database, database.MIGRATIONS, "alembic_version")
        yield _check_database("database", home.database, fault)
    if os.path.exists(home.ledger):
        fault = database.find_fault(home.ledger, ledger.MIGRATIONS, "ledger_version")
        yield _check_database("ledger", home.ledger, fault)


def _check_folder(home: Home, nearest: Path) -> Check:
    is_roots = home.is_shared and os.geteuid() != 0
    if not is_roots:
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            found = f"{nearest} is not a folder that you can write to"
            return Check("home", Outcome.FAILED, found, _MOVE_HOME)
        try:
            if nearest == home.path:
                check_ownership(home)
        except UserError as error:
            return Check("home", Outcome.FAILED, f"{home.path} is not safe to use", str(error))
        for path in (home.lock, home.log, home.database, home.ledger, home.jobs):
            is_right_kind = os.path.isdir(path) == (path == home.jobs)
            if os.path.exists(path) and not (is_right_kind and os.access(path, os.R_OK | os.W_OK)):
                advice = "Make it yours to read and write, or move it away."
                return Check("home", Outcome.FAILED, f"a server cannot use {path}", advice)
    file_system = _file_system_of(nearest)
    found = f"{home.path}, on {file_system}"
    if file_system.startswith(_NETWORK_FILE_SYSTEMS):
        found += ", where locks and the database are not reliable"
        return Check("home", Outcome.WARNING, found, _MOVE_HOME)
    return Check("home", Outcome.OK, found)


def _file_system_of(path: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((kinds[each] for each in (path, *path.parents) if each in kinds), "a file system")


def _check_disk(path: Path) -> Check:
    free = shutil.disk_usage(path).free >> 20
    found = f"{show_memory(free)} is free"
    advice = "Free some space. Checkpoints in the home's folder 'jobs' stay until you delete them."
    files = os.statvfs(path)
    if files.f_files and not files.f_favail:
        return Check("disk", Outcome.FAILED, "it has room for no more files", advice)
    if free < _LOW_MIB:
        return Check("disk", Outcome.FAILED if free < _FULL_MIB else Outcome.WARNING, found, advice)
    return Check("disk", Outcome.OK, found)


def _check_database(kind: str, path: Path, fault: str | None) -> Check:
    if fault is None:
        return Check(kind, Outcome.OK, f"{path.name} is intact")
    advice = f"Stop any server. Then restore the file, or move {path.name}* away to start afresh."
    if fault == database.FROM_A_NEWER_VERSION:
        advice = "Upgrade Giveway."
    return Check(kind, Outcome.FAILED, f"{path} {fault}", advice)


def check_options(home: Home, refusal: str | None, status: Reply | None) -> Iterator[Check]:
    if refusal and not home.is_shared:
        outcome = Outcome.WARNING if status else Outcome.FAILED
        yield Check("options", outcome, "'giveway run' could not start a server", refusal)


def remembered_options(home: Home) -> Reply:
    """Return the options that the next automatic server would have. They may hold secrets."""
    with contextlib.suppress(OSError):
        return read_json(str(home.options)) or {}
    return {}


def check_policy(home: Home, status: Reply | None) -> tuple[Check, Policy]:
    """Return the check, and the policy. If that cannot be read, it is the default one."""
    named = status["server"]["policy"] if status else remembered_options(home).get("policy")
    path = Path(named) if isinstance(named, str) else home.default_policy
    if not named and not os.path.exists(path):
        return Check("policy", Outcome.OK, "there is none, so the defaults apply"), Policy()
    if home.is_shared and os.geteuid() != 0 and not os.access(path, os.R_OK):
        return Check("policy", Outcome.SKIPPED, f"only root can read {path}"), Policy()
    try:
        policy = load_policy(path)
    except UserError:
        advice = f"See why with: giveway check {path}"
        return Check("policy", Outcome.FAILED, f"{path} is refused", advice), Policy()
    return Check("policy", Outcome.OK, f"{path} is valid"), policy
