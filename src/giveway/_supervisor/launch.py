"""This module starts the job's first process, as its submitter."""

import errno
import fcntl
import os
import signal
import termios

from giveway._supervisor import surroundings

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
    port_claim: int | None
    """An inherited descriptor, which reserves the job's port for as long as it is open."""
    refusal: str | None
    """Why the command must not be run, if it must not."""
    notice_signal: int | None
    interactive: bool
    most_output: int
    """The limit on the size of the run's log, in bytes."""
    records: object
    """What the job store knows of the job. A server that has lost its store reads it from here."""

    def __init__(self, **fields: object) -> None:
        # A server of version 0.1.0 sends none of these, and may still run after an upgrade.
        self.surroundings = {}
        self.port_claim = None
        self.refusal = None
        vars(self).update(fields)

    def give_to_submitter(self, path: str) -> None:
        if self.identity:
            uid, gid, _ = self.identity
            os.chown(path, uid, gid, follow_symlinks=False)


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
        if launch.identity:
            uid, gid, groups = launch.identity
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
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
