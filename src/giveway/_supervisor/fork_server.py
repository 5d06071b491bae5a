"""The fork server is a process that has imported the supervisor, and forks one for each run.

Starting a new Python would be most of what a short job costs. The fork server's standard input is
a socket to the server, and it ends when that closes. The supervisors run on.

A request is a run's folder, with four descriptors: the Launch, the supervisor's log, the control
pipe, and the claim on the job's port. The answer is the supervisor's process id.
"""

import ctypes
import os
import signal
import socket
import sys

from giveway._supervisor.main import supervise

_LONGEST_REQUEST = 1 << 16
_DESCRIPTORS = 4


def main() -> None:
    """The last argument is only room, in which each supervisor writes its own arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the supervisors.
    server = socket.socket(fileno=os.dup(0))
    while True:
        folder, descriptors, _, _ = socket.recv_fds(server, _LONGEST_REQUEST, _DESCRIPTORS)
        if not folder:
            return
        pid = os.fork()
        if not pid:
            try:
                server.close()
                _become_supervisor(folder, *descriptors)
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        server.send(str(pid).encode())


def _become_supervisor(folder: bytes, launch: int, log: int, control: int, port_claim: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for source, target in ((launch, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(launch)
    os.close(log)
    os.set_inheritable(port_claim, False)
    _set_last_arguments(folder, str(control).encode())
    supervise(os.fsdecode(folder), control)


def _set_last_arguments(*words: bytes) -> None:
    """Show which run this is in `ps`, which is also how a later server finds its supervisor."""
    with open("/proc/self/stat", "rb") as stat:
        _, _, fields_after_name = stat.read().rpartition(b")")
    end_of_arguments = int(fields_after_name.split()[46])
    text = b"\0".join([b"", *words, b""])
    assert len(text) <= len(os.fsencode(sys.argv[-1]))
    ctypes.memmove(end_of_arguments - len(text), text, len(text))
