"""This module prepares a run's folder, and starts its supervisor, or a hook's."""

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from giveway._drivers.local.host.users import User
from giveway._drivers.local.job_paths import (
    checkpoint_folder,
    named_checkpoint_folder,
    output_path,
)
from giveway._drivers.local.runs.cgroups import Confinement
from giveway._drivers.local.runs.environment import GpuEnvironment, invocation_of
from giveway._drivers.local.runs.fork_server import ForkServer, command_for, supervisor_environment
from giveway._drivers.local.runs.ports import reserve_port
from giveway._protocol.home import Home
from giveway._protocol.memfd import memory_file
from giveway._protocol.run_files import RunFiles
from giveway._store.records import JobRecord, WholeJob


def spawn_supervisor(
    fork_server: ForkServer,
    home: Home,
    whole: WholeJob,
    files: RunFiles,
    gpus: GpuEnvironment,
    confinement: Confinement,
    max_output_mib: int,
) -> tuple[int | None, int]:
    """Start a job's supervisor. Return its process id, and the writing end of its control pipe."""
    record = whole.job
    owner = _owner_to_switch_to(record)
    _make_folders(home, record, files, owner)
    launch = _as_submitter(record, owner) | {
        "notice_signal": record.launch["signal"] if record.spec.checkpointing.on_notice else None,
        "interactive": record.spec.interactive,
        "most_output": max_output_mib << 20,
        "output": output_path(record),
        "error_output": output_path(record, "error_output"),
        "checkpoint_folder": named_checkpoint_folder(record),
        "scripts": record.launch.get("scripts", {}),
        "cgroup": confinement.group,
        "memory_limit": confinement.memory,
        "records": msgspec.to_builtins(whole),
    }
    with contextlib.ExitStack() as cleanup:
        port = cleanup.enter_context(reserve_port())
        launch |= invocation_of(home, record, files, gpus, port.number)._asdict()
        # The pipe has its reader before the supervisor exists, so it never looks dead too early.
        reader = os.open(files.control, os.O_RDWR)
        cleanup.callback(os.close, reader)
        launch_file = cleanup.enter_context(memory_file(json.dumps(launch).encode()))
        writer = os.open(files.control, os.O_WRONLY | os.O_NONBLOCK)
        try:
            with open(supervisor_log(files), "wb") as log:
                pid = fork_server.fork(
                    files.folder, launch_file.fileno(), log.fileno(), reader, port.claim
                )
        except OSError:
            os.close(writer)
            raise
    return pid, writer


def spawn_hook(
    home: Home, record: JobRecord, files: RunFiles, call: Mapping[str, object]
) -> subprocess.Popen[bytes]:
    """Start the supervisor of one of a job's hooks. `call` has the rest of its HookLaunch."""
    with contextlib.suppress(OSError):  # A hook is called even if its output cannot be kept.
        _make_run_folder(home, files)
    launch = _as_submitter(record, _owner_to_switch_to(record))
    launch |= {**call, "run_folder": files.folder, "interactive": False}
    with memory_file(json.dumps(launch).encode()) as launch_file:
        return subprocess.Popen(
            command_for("hook"),
            stdin=launch_file,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=supervisor_environment(),
            start_new_session=True,
        )


def _as_submitter(record: JobRecord, owner: User | None) -> dict[str, object]:
    """Return the part of a Launch that says as whom, and where, the command runs."""
    return {
        "folder": record.launch["folder"],
        "umask": record.launch["umask"],
        "surroundings": record.launch.get("surroundings", {}),
        "identity": (owner.uid, owner.gid, owner.group_ids()) if owner else None,
    }


def mark_not_started(files: RunFiles) -> None:
    """Leave the proof that a run has not begun, without which none is launched a second time."""
    job_folder = Path(files.folder).parent
    for folder in (job_folder.parent, job_folder, Path(files.folder)):
        folder.mkdir(exist_ok=True)
    Path(files.not_started).touch()


def supervisor_log(files: RunFiles) -> str:
    return f"{files.folder}/supervisor.log"


def _owner_to_switch_to(record: JobRecord) -> User | None:
    """Return the job's submitter, or None if the server runs as that user already."""
    if record.uid is None or record.uid == os.geteuid():
        return None
    return User.look_up(record.uid, record.launch["gid"])


def _make_run_folder(home: Home, files: RunFiles) -> None:
    for folder in (home.jobs, Path(files.folder).parent, Path(files.folder)):
        folder.mkdir(exist_ok=True)
        if home.is_shared:
            folder.chmod(0o711)


def _make_folders(home: Home, record: JobRecord, files: RunFiles, owner: User | None) -> None:
    _make_run_folder(home, files)
    # The job's user owns only the two innermost folders, so cannot redirect the server's paths.
    checkpoints = [] if named_checkpoint_folder(record) else [checkpoint_folder(home, record)]
    for folder in (*checkpoints, Path(files.reports)):
        folder.mkdir(exist_ok=True)
        if owner:
            os.chown(folder, owner.uid, owner.gid, follow_symlinks=False)
    for leftover in (files.control, files.terminal):
        Path(leftover).unlink(missing_ok=True)
    os.mkfifo(files.control, 0o600)
