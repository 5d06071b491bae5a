import fcntl
import os
import select
import signal
import struct
import termios

import pytest

from tests.drivers.local.harness import SHORT_GRACE, Job, is_alive
from tests.support import eventually


class Window:
    """A terminal with `giveway run -it sh` in it."""

    def __init__(self, machine, *options):
        self.master, self.slave = os.openpty()
        self.resize(30, 100)
        self.settings = termios.tcgetattr(self.slave)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        words = ("run", "-it", *options, "sh")
        self.client = machine.start(*words, environment={"PS1": "ready> "}, **ends)
        self._shown = ""
        self.shows("ready> ")

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())
        return self

    def shows(self, text):
        def shown():
            while select.select([self.master], [], [], 0)[0]:
                self._shown += os.read(self.master, 4096).decode()
            return text in self._shown

        eventually(shown, repr(text))
        self._shown = self._shown.partition(text)[2]


@pytest.fixture
def window(machine):
    window = Window(machine.serve(gpus=1, policy=SHORT_GRACE))
    yield window
    os.close(window.master)
    os.close(window.slave)


def test_output_file_has_what_the_terminal_showed(machine):
    window = Window(machine.serve(), "--output", "log")

    window.type("echo $((6*7)); exit\n")

    assert window.client.wait() == 0
    assert b"42\r\n" in (machine.work / "log").read_bytes()
    os.close(window.master)
    os.close(window.slave)


def test_shell_has_a_real_terminal(window):
    window.type("stty size; echo card=$CUDA_VISIBLE_DEVICES\n").shows("30 100\r\ncard=0")
    window.resize(40, 120)
    window.client.send_signal(signal.SIGWINCH)
    window.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo $((6*7))\n')
    window.shows("42")

    window.type("sh -c 'echo $((7*7)); exec sleep 1000'\n").shows("49")
    window.type("\x03").shows("ready> ")
    window.type("exit 9\n")

    assert window.client.wait() == 9
    assert termios.tcgetattr(window.slave) == window.settings


def test_shell_outlives_the_server(machine, window):
    machine.kill_server()
    window.type("echo $((6*7))\n").shows("42")
    machine.start_again()

    window.type("exit\n")

    assert window.client.wait() == 0


def test_preempted_shell_is_told_and_not_queued_again(machine, window):
    machine.submit("true", "--tier critical")

    window.shows("giving way to job 2")

    assert window.client.wait() == 75
    assert Job(machine, "1")["state"] == "preempted"


def test_closing_the_window_frees_the_gpu(machine, window):
    window.type("echo $$ > pid\n")
    shell = machine.pid_in("pid")

    window.client.kill()

    assert machine.submit("true").exit_code() == 0
    assert not is_alive(shell)
