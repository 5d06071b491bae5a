"""This module runs a real HTTP proxy on loopback."""

import contextlib
import shutil
import socket
import subprocess

from tests.support import eventually, free_port, lacking

NOT_LOOPBACK = "0.0.0.0"
"""Linux takes this for the machine itself, but a proxy is not skipped for it as for 127.0.0.1."""
PASSWORD = "secret"


class Tinyproxy(contextlib.AbstractContextManager):
    """A Tinyproxy asks for a password, and logs each request."""

    def __init__(self, folder):
        port = free_port()
        self.url = f"http://user:{PASSWORD}@127.0.0.1:{port}"
        self._log = folder / "tinyproxy.log"
        config = folder / "tinyproxy.conf"
        config.write_text(
            f'Port {port}\nListen 127.0.0.1\nBasicAuth user {PASSWORD}\nLogFile "{self._log}"\n'
        )
        program = shutil.which("tinyproxy") or lacking("tinyproxy")
        self._process = subprocess.Popen([program, "-d", "-c", config])

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(is_listening, "tinyproxy")

    @property
    def log(self):
        return self._log.read_text()

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
