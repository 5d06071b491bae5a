"""These helpers find the manual's blocks of commands, and type them into a shell."""

import os
import re
import subprocess
import sysconfig

from tests.drivers.kubernetes.harness.control_plane import BINARIES
from tests.support import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]

# What a newcomer who follows the manual should never be shown.
SCOLDING = re.compile(r"warning|error|traceback|failed|did not", re.IGNORECASE)


def page_named(name):
    """Return the README, or a page by its path under docs, as in "admin/cost"."""
    return README if name == "README" else DOCS / f"{name}.md"


def blocks_of(page, language="sh"):
    texts = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text.replace("\\\n", "") for text in texts]


def block(name, having="", language="sh"):
    """Return the one block of a page that has this text in it."""
    [text] = (text for text in blocks_of(page_named(name), language) if having in text)
    return text


class Reader:
    """A Reader follows the manual, in an empty folder and with no cluster."""

    def __init__(self, machine):
        self.machine = machine
        path = os.pathsep.join([sysconfig.get_path("scripts"), str(BINARIES), os.environ["PATH"]])
        machine.environment |= {"PATH": path, "HOME": str(machine.folder), "KUBECONFIG": os.devnull}

    def start(self, script, **options):
        """Start a script, whose output includes its standard error."""
        shell = ["bash", "-euo", "pipefail", "-c"]
        # The shell passes over a failure on the left of &&.
        script = script.replace(" && ", "; ")
        return self.machine.start(script, program=shell, stderr=subprocess.STDOUT, **options)

    def types(self, script, **options):
        shell = self.start(script, **options)
        output, _ = shell.communicate()
        assert shell.returncode == 0, output
        return output

    def with_examples(self):
        self.machine.giveway("examples")
        return self

    def file(self, name):
        return self.machine.work / name
