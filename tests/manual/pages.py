"""The manual's blocks of commands, and a shell to type them into."""

import os
import re
import subprocess
import sysconfig

from tests.drivers.kubernetes.harness.control_plane import BINARIES
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    found = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text.replace("\\\n", "") for text in found]


def block(name, having=""):
    [page] = (page for page in PAGES if page.stem == name)
    [text] = (text for text in blocks_of(page) if having in text)
    return text


class Reader:
    """Someone who follows the manual, in a folder that has the examples and no cluster."""

    def __init__(self, machine):
        self.machine = machine
        (machine.work / "examples").symlink_to(ROOT / "examples")
        path = os.pathsep.join([sysconfig.get_path("scripts"), str(BINARIES), os.environ["PATH"]])
        machine.environment |= {"PATH": path, "HOME": str(machine.folder), "KUBECONFIG": os.devnull}

    def start(self, script, **options):
        """Standard error is part of the output."""
        shell = ["bash", "-euo", "pipefail", "-c"]
        # The shell passes over a failure on the left of &&.
        script = script.replace(" && ", "; ")
        return self.machine.start(script, program=shell, stderr=subprocess.STDOUT, **options)

    def types(self, script, **options):
        shell = self.start(script, **options)
        output, _ = shell.communicate()
        assert shell.returncode == 0, output
        return output

    def file(self, name):
        return self.machine.work / name
