"""This module prepares a run's folder, and starts its supervisor."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

import giveway
from giveway._drivers.local.host.users import User
from giveway._drivers.local.placeholders import checkpoint_folder, named_checkpoint_folder
from giveway._drivers.local.runs.environment import Environment, GpuEnvironment, invocation_of
from giveway._drivers.local.runs.ports import reserve_port
from giveway._protocol.home import Home
from giveway._protocol.memfd import memory_file
from giveway._protocol.run_files import RunFiles
from giveway._store.records import JobRecord, WholeJob

# Without site-packages, and without runpy, a supervisor starts in about half the time.
_SUPERVISOR_COMMAND = (
    sys.executable,
    "-I",
    "-S",
    "-c",
    "import sys; sys.path.append(sys.argv.pop(1)); import giveway._supervisor.main as m; m.main()",
    str(Path(giveway.__file__).parent.parent),
)


def spawn_supervisor(
    home: Home, whole: WholeJob, files: RunFiles, gpus: GpuEnvironment, max_output_mib: int
) -> tuple[subprocess.Popen[bytes], int]:
    """Start a job's supervisor. Return it, with the writing end of its control pipe."""
    record = whole.job
    owner = _owner_to_switch_to(record)
    _make_folders(home, record, files, owner)
    launch = {
        "folder": record.launch["folder"],
        "umask": record.launch["umask"],
        "surroundings": record.launch.get("surroundings", {}),
        "identity": (owner.uid, owner.gid, owner.group_ids()) if owner else None,
        "notice_signal": record.launch["signal"] if record.spec.checkpointing.on_notice else None,
        "interactive": record.spec.interactive,
        "most_output": max_output_mib << 20,
        "records": msgspec.to_builtins(whole),
    }
    with contextlib.ExitStack() as cleanup:
        port = cleanup.enter_context(reserve_port())
        launch |= invocation_of(home, record, files, gpus, port.number)._asdict()
        launch["port_claim"] = port.claim
        # The pipe has its reader before the supervisor exists, so it never looks dead too early.
        reader = os.open(files.control, os.O_RDWR)
        cleanup.callback(os.close, reader)
        launch_file = cleanup.enter_context(memory_file(json.dumps(launch).encode()))
        writer = os.open(files.control, os.O_WRONLY | os.O_NONBLOCK)
        try:
            with open(supervisor_log(files), "wb") as log:
                supervisor = subprocess.Popen(
                    [*_SUPERVISOR_COMMAND, files.folder, str(reader)],
                    stdin=launch_file,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=_supervisor_environment(),
                    pass_fds=[reader, port.claim],
                    start_new_session=True,
                )
        except OSError:
            os.close(writer)
            raise
    return supervisor, writer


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


def _supervisor_environment() -> Environment:
    """Return an environment with nothing of the submitter's, as a supervisor may run as root."""
    environment = {"LC_ALL": "C.UTF-8"}
    # Some builds of Python cannot start without their libraries.
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment


def _make_folders(home: Home, record: JobRecord, files: RunFiles, owner: User | None) -> None:
    for folder in (home.jobs, home.job_folder(record.id), Path(files.folder)):
        folder.mkdir(exist_ok=True)
        if home.is_shared:
            folder.chmod(0o711)
    # The job's user owns only the two innermost folders, so cannot redirect the server's paths.
    checkpoints = [] if named_checkpoint_folder(record) else [checkpoint_folder(home, record)]
    for folder in (*checkpoints, Path(files.reports)):
        folder.mkdir(exist_ok=True)
        if owner:
            os.chown(folder, owner.uid, owner.gid, follow_symlinks=False)
    for leftover in (files.control, files.terminal):
        Path(leftover).unlink(missing_ok=True)
    os.mkfifo(files.control, 0o600)
