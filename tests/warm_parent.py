"""The warm parent is a program that imports all of Giveway once, and forks a `giveway` on request.

Importing a server takes over a second, and a fork a hundredth of that. `tests.processes` starts
this program, with a socket as its standard input, and is its only client. A request is four file
descriptors: a channel, and the child's standard streams. The child reads its command from the
channel. The parent writes the child's pid there, and later its exit code, a line for each.
"""

import atexit
import contextlib
import gc
import importlib
import io
import os
import pickle
import pkgutil
import signal
import socket
import sys
import traceback
from importlib.metadata import entry_points

import giveway

# Each of these is a program, or needs a training framework, or is run by Alembic.
_NOT_IMPORTED = ("__main__", "checkpoint", "migrations")
# Libraries import these when they are first used. That takes time, and a child that has become
# another user may be unable to read this Python's files.
_IMPORTED_LATE = (
    "concurrent.futures.thread",
    "difflib",
    "encodings.ascii",
    "encodings.idna",
    "encodings.unicode_escape",
    "locale",
    "shutil",
    "sqlalchemy.dialects.sqlite",
    "sqlite3",
    "subprocess",
)


def import_giveway():
    """Import all that a `giveway` process may need, and return the command's entry point."""
    gc.disable()
    import_all(giveway)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    [script] = entry_points(group="console_scripts", name="giveway")
    command = script.load()
    gc.freeze()  # Or each child's collector would walk, and so copy, all of it.
    gc.enable()
    return command


def import_all(package):
    for module in pkgutil.iter_modules(package.__path__):
        if module.name not in _NOT_IMPORTED:
            imported = importlib.import_module(f"{package.__name__}.{module.name}")
            if module.ispkg:
                import_all(imported)


def fork_on_request():
    """Return the request's descriptors in each child. Exit when the client has gone."""
    requests = socket.socket(fileno=os.dup(0))
    channels = {}

    def tell(pid, number):
        with contextlib.suppress(OSError):  # The test may have lost interest.
            os.write(channels[pid], b"%d\n" % number)

    def report_exits(*_):
        for pid in list(channels):
            with contextlib.suppress(ChildProcessError):  # A nested call has reported it.
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    tell(pid, os.waitstatus_to_exitcode(status))
                    os.close(channels.pop(pid))

    signal.signal(signal.SIGCHLD, report_exits)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        pid = os.fork()
        if pid == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.close()
            for channel in channels.values():
                os.close(channel)
            return descriptors
        channel, *streams = descriptors
        with contextlib.suppress(OSError):
            os.write(channel, b"%d\n" % pid)
        channels[pid] = channel
        for stream in streams:
            os.close(stream)
        report_exits()  # It may have ended before it was listed.
    os._exit(0)


def become(channel, *streams):
    """Give this process what a new one would have been started with."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with open(channel, "rb") as file:
        words, environment, folder, umask, account, patch = pickle.load(file)
    for name, mode in (("stdin", "rb"), ("stdout", "wb"), ("stderr", "wb")):
        stream = reopened(getattr(sys, name), mode)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.argv = ["giveway", *words]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if umask >= 0:
        os.umask(umask)
    if account:
        os.setgroups([])
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
    exec(patch, {})


def reopened(stream, mode):
    """Return a standard stream as Python opens it, for what its descriptor has become."""
    number = stream.fileno()
    buffering = 0 if stream.write_through and mode == "wb" else -1
    return io.TextIOWrapper(
        open(number, mode, buffering, closefd=False),
        stream.encoding,
        stream.errors,
        newline="\n",
        line_buffering=not stream.write_through and (number == 2 or os.isatty(number)),
        write_through=stream.write_through,
    )


def main():
    command = import_giveway()
    become(*fork_on_request())
    exit_code = 1

    # Registered first, it runs last, and spares the child the freeing of every module.
    @atexit.register
    def leave():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)

    try:
        sys.exit(command())
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            exit_code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()


if __name__ == "__main__":
    main()
