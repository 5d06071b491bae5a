"""Preparing a run's folder and environment, and starting its supervisor."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import giveway
from giveway._drivers.local.callers import Caller
from giveway._drivers.local.gpu_environment import Environment
from giveway._protocol.home import Home
from giveway._protocol.memfd import memory_file
from giveway._protocol.run_files import RunFiles
from giveway._store.records import JobRecord

# Without site-packages, and without runpy, a supervisor starts in about half the time.
_SUPERVISOR = (
    "import sys; sys.path.append(sys.argv.pop(1)); import giveway._supervisor.main as m; m.main()"
)
_PACKAGES = str(Path(giveway.__file__).parent.parent)


def files_of(home: Home, record: JobRecord) -> RunFiles:
    return RunFiles(str(home.run_folder(record.id, record.attempts)))


def spawn(
    home: Home, record: JobRecord, of_gpus: tuple[Environment, Environment], most_output: int
) -> tuple[subprocess.Popen[bytes], int]:
    """The supervisor, and the writing end of its control pipe. `most_output` is in MiB."""
    files, launch = files_of(home, record), record.launch
    identity = None
    if record.uid is not None and record.uid != os.geteuid():
        submitter = Caller.of(record.uid, launch["gid"])
        identity = (submitter.uid, submitter.gid, submitter.group_ids())
    _make_folders(home, record, files, identity and identity[:2])
    signals = record.spec.checkpointing.on_notice
    instructions = {
        "command": launch["command"],
        "folder": launch["folder"],
        "umask": launch["umask"],
        "environment": _environment(home, record, files, *of_gpus),
        "identity": identity,
        "notice_signal": launch["signal"] if signals else None,
        "interactive": record.spec.interactive,
        "most_output": most_output << 20,
    }
    with contextlib.ExitStack() as cleanup:
        # The pipe has its reader before the supervisor exists, so it never looks dead too early.
        reader = os.open(files.control, os.O_RDWR)
        cleanup.callback(os.close, reader)
        sheet = cleanup.enter_context(memory_file(json.dumps(instructions).encode()))
        writer = os.open(files.control, os.O_WRONLY | os.O_NONBLOCK)
        try:
            with open(f"{files.folder}/supervisor.log", "wb") as log:
                child = subprocess.Popen(
                    [
                        sys.executable,
                        "-I",
                        "-S",
                        "-c",
                        _SUPERVISOR,
                        _PACKAGES,
                        files.folder,
                        str(reader),
                    ],
                    stdin=sheet,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=_supervisor_environment(),
                    pass_fds=[reader],
                    start_new_session=True,
                )
        except OSError:
            os.close(writer)
            raise
    return child, writer


def _supervisor_environment() -> dict[str, str]:
    """Nothing of the submitter's. Some builds of Python cannot start without their libraries."""
    return {"LC_ALL": "C.UTF-8"} | {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}


def _make_folders(
    home: Home, record: JobRecord, files: RunFiles, owner: tuple[int, int] | None
) -> None:
    """The job's user owns only the two innermost folders, so cannot redirect any path of ours."""
    for folder in (home.jobs, home.job_folder(record.id), Path(files.folder)):
        folder.mkdir(exist_ok=True)
        if home.is_shared:
            folder.chmod(0o711)
    for folder in (home.checkpoint_folder(record.id), Path(files.reports)):
        folder.mkdir(exist_ok=True)
        if owner:
            os.chown(folder, *owner, follow_symlinks=False)
    for leftover in (files.control, files.terminal):
        Path(leftover).unlink(missing_ok=True)
    os.mkfifo(files.control, 0o600)


def _environment(
    home: Home, record: JobRecord, files: RunFiles, defaults: Environment, of_gpus: Environment
) -> Environment:
    return {
        "PYTHONUNBUFFERED": "1",
        **defaults,
        **record.environment,
        **of_gpus,
        "GIVEWAY_JOB_ID": record.id,
        "GIVEWAY_ATTEMPT": str(record.attempts),
        "GIVEWAY_CHECKPOINT_DIR": str(home.checkpoint_folder(record.id)),
        "GIVEWAY_NOTICE_FILE": files.notice,
        "GIVEWAY_WATCHING_FILE": files.watching,
        "GIVEWAY_SAVED_FILE": files.saved,
    }
