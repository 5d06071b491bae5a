"""Starting the job's first process, as its submitter."""

import errno
import fcntl
import os
import signal
import termios

NOT_FOUND, NOT_RUNNABLE = 127, 126


class Launch:
    """What to run, as the server sends it. `identity` is None to stay the same user."""

    command: list[str]
    folder: str
    environment: dict[str, str]
    umask: int
    identity: tuple[int, int, list[int]] | None
    notice_signal: int | None
    interactive: bool
    most_output: int

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def hand_over(self, path: str) -> None:
        if self.identity:
            os.chown(path, self.identity[0], self.identity[1], follow_symlinks=False)


def start(launch: Launch, streams: tuple[int, int, int]) -> int:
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
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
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
        _complain(f"cannot start the job: {error}")
    finally:
        os._exit(code)


def _execute(launch: Launch) -> int:
    os.umask(launch.umask)
    try:
        os.chdir(launch.folder)
    except OSError as error:
        _complain(f"cannot enter {launch.folder}: {error.strerror}. Submit from another folder.")
        return NOT_RUNNABLE
    # The search is written out because execvpe imports a module, which this user may not read.
    name = launch.command[0]
    folders = [""] if "/" in name else launch.environment.get("PATH", os.defpath).split(":")
    refusal = None
    for path in (os.path.join(folder, name) for folder in folders):
        try:
            os.execve(path, launch.command, launch.environment)
        except OSError as error:
            if os.path.exists(path):
                refusal = refusal or error
    if refusal is None:
        _complain(f"command not found: {name}. Check its spelling and your PATH.")
        return NOT_FOUND
    mend = "Check that it is an executable file."
    if refusal.errno in (errno.ENOEXEC, errno.ENOENT):
        mend = "Check that its first line names an interpreter that exists, as in #!/bin/sh."
    _complain(f"cannot run {name}: {refusal.strerror}. {mend}")
    return NOT_RUNNABLE


def _complain(message: str) -> None:
    os.write(2, os.fsencode(f"giveway: {message}\n"))
