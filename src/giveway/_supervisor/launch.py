"""This module starts the job's first process, as its submitter."""

import errno
import fcntl
import os
import signal
import termios

from giveway._protocol.command.script_changes import changed_scripts
from giveway._supervisor import cgroup, surroundings

# These exit codes are the shell's.
NOT_RUNNABLE = 126
NOT_FOUND = 127


class Launch:
    """A Launch is what to run. The server sends it as JSON, with these names as its keys."""

    command: list[str]
    folder: str
    environment: dict[str, str]
    umask: int
    identity: tuple[int, int, list[int]] | None
    """The user id, group id and other groups to run as. None means the supervisor's own."""
    surroundings: surroundings.Surroundings
    """The submitter's priorities and limits. Any that are left out stay the server's."""
    refusal: str | None
    """Why the command must not be run, if it must not."""
    notice_signal: int | None
    interactive: bool
    most_output: int
    """The limit on the size of the run's log, in bytes."""
    output: str | None
    """A file of the submitter's, to which the job's output is copied."""
    error_output: str | None
    """Another, which takes the job's standard error in its place."""
    checkpoint_folder: str | None
    """A folder that the submitter has named, and that is to be made with their rights."""
    scripts: dict[str, int]
    """The fingerprint that each of the job's scripts had at its submission, by its path."""
    cgroup: str | None
    """The folder of the control group that the job is to run in."""
    memory_limit: int | None
    """That group's limit, in MiB."""
    records: object
    """What the job store knows of the job. A server that has lost its store reads it from here."""

    def __init__(self, **fields: object) -> None:
        # A server of version 0.1.0 sends none of these, and may still run after an upgrade.
        self.surroundings = {}
        self.refusal = None
        self.output = None
        self.error_output = None
        self.checkpoint_folder = None
        self.scripts = {}
        self.cgroup = None
        self.memory_limit = None
        vars(self).update(fields)

    def give_to_submitter(self, file: str | int) -> None:
        """Change the owner of a file, which is given by its path or by a descriptor."""
        if self.identity:
            uid, gid, _ = self.identity
            if isinstance(file, int):
                os.fchown(file, uid, gid)
            else:
                os.lchown(file, uid, gid)


def become_submitter(launch: Launch) -> None:
    """Give up the server's rights for good, if they are not the submitter's own."""
    if launch.identity:
        uid, gid, groups = launch.identity
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def start(launch: Launch, streams: tuple[int, int, int]) -> int:
    """Start the job with `streams` as its stdin, stdout and stderr, and return its process id."""
    # subprocess cannot serve here: it enters the folder before it changes user.
    pid = os.fork()
    if pid:
        return pid
    code = NOT_RUNNABLE
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.setsid()
        if launch.interactive:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        if launch.cgroup:
            cgroup.join(launch.cgroup)
        become_submitter(launch)
        # Only from here on is anything of the submitter's used.
        code = _execute(launch)
    except BaseException as error:
        _print_error(f"cannot start the job: {error}")
    finally:
        os._exit(code)


def _execute(launch: Launch) -> int:
    """Replace this process with the job's command. If that fails, say why and return a code."""
    if launch.refusal:
        _print_error(launch.refusal)
        return NOT_RUNNABLE
    os.umask(launch.umask)
    if refused := surroundings.enter(launch.surroundings):
        _print_error(f"this job has the server's {' and '.join(refused)}, and cannot have yours.")
    try:
        os.chdir(launch.folder)
    except OSError as error:
        _print_error(f"cannot enter {launch.folder}: {error.strerror}. Submit from another folder.")
        return NOT_RUNNABLE
    if launch.checkpoint_folder:
        try:
            os.makedirs(launch.checkpoint_folder, exist_ok=True)
        except OSError as error:
            folder = launch.checkpoint_folder
            _print_error(f"cannot make {folder}: {error.strerror}. Name another --checkpoint-dir.")
            return NOT_RUNNABLE
        if not os.access(launch.checkpoint_folder, os.W_OK | os.X_OK):
            folder = launch.checkpoint_folder
            _print_error(f"cannot write in {folder}. Name another --checkpoint-dir.")
            return NOT_RUNNABLE
    for path in changed_scripts(launch.scripts):
        _print_error(f"warning: {path} has changed since the job was submitted.")
    # The search is written out because execvpe imports a module, which this user may not read.
    name = launch.command[0]
    folders = [""] if "/" in name else launch.environment.get("PATH", os.defpath).split(":")
    first_error = None
    for path in (os.path.join(folder, name) for folder in folders):
        try:
            os.execve(path, launch.command, launch.environment)
        except OSError as error:
            if os.path.exists(path):
                first_error = first_error or error
    if first_error is None:
        _print_error(f"command not found: {name}. Check its spelling and your PATH.")
        return NOT_FOUND
    advice = "Check that it is an executable file."
    if first_error.errno in (errno.ENOEXEC, errno.ENOENT):
        advice = "Check that its first line names an interpreter that exists, as in #!/bin/sh."
    _print_error(f"cannot run {name}: {first_error.strerror}. {advice}")
    return NOT_RUNNABLE


def _print_error(message: str) -> None:
    os.write(2, os.fsencode(f"giveway: {message}\n"))
