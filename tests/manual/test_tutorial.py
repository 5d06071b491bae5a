"""The tutorial works from start to end, prints what it quotes, and shows no warning or error."""

import getpass
import re

import pytest

from tests.drivers.local.harness import Job
from tests.manual.pages import SCOLDING, blocks_of, page_named

# A block of commands, and the next block if that quotes their output.
STEP = re.compile(r"^```sh\n([^`]*)```\n(?:(?:(?!```).*\n)*```text\n([^`]*)```)?", re.MULTILINE)


def wording_of(output):
    """Return the lines of an output, without what differs from one run or reader to the next."""
    output = re.sub(r"/\S+/policy.yaml", "PATH", output)
    output = re.sub(r"\b[A-Z][a-z]{2} +\d+ [\d:]+", "DATE", output)
    output = re.sub(r"\b\d+m( \d+s)?\b", "0s", output)
    output = re.sub(r"\d+(\.\d+)?", "0", output)
    output = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "user", output)
    return [" ".join(line.split()) for line in output.splitlines()]


class Terminal:
    """A Terminal keeps its variables and its folder from one block to the next."""

    def __init__(self, reader):
        self.reader = reader
        self.session = reader.machine.folder / "session"
        # The tutorial's state folder is then the machine's, whose processes are cleared away.
        self.session.write_text(f"PWD={reader.machine.folder}")
        self.steps = iter(STEP.findall(page_named("tutorial").read_text()))

    def skips(self, having):
        script, _ = next(self.steps)
        assert having in script

    def types(self, having):
        """Type the tutorial's next block, which has this text in it."""
        script, quoted = next(self.steps)
        assert having in script
        restore = f'set -a; source {self.session}; cd "$PWD"'
        output = self.reader.types(f"{restore}\n{script}\nexport -p > {self.session}")
        assert not SCOLDING.search(output), output
        printed = wording_of(output)
        assert [line for line in wording_of(quoted) if line not in printed] == [], output
        return output


@pytest.mark.usefixtures("within_one_day")
def test_the_tutorial(reader):
    """It waits where a person would be reading."""
    terminal = Terminal(reader)
    training, retraining = Job(reader.machine, "1"), Job(reader.machine, "2")

    terminal.skips("pip install")
    terminal.types("giveway examples")
    assert "is valid" in terminal.types("giveway check")
    assert terminal.types("train_loop.py").endswith("\n1\n")
    training.prints("step 3")
    assert "borrowing" in terminal.types("giveway status")

    assert terminal.types("--tier critical") == "2\n"
    retraining.reaches("running")
    assert "giving way to job 2" in terminal.types("giveway why 1")
    assert (training["state"], training["at_notice"]) == ("waiting", "saved")
    last = int(terminal.types("last=").removeprefix("step "))

    terminal.types("giveway cancel 2")
    training.prints(f"step {last + 2}\n")
    steps = re.findall(r"step (\d+)", terminal.types("grep"))
    assert list(map(int, steps)) == list(range(last - 2, last + 3))

    report = terminal.types("giveway report")
    assert "fraud" in report
    assert "research" in report
    assert "http://127.0.0.1:" in terminal.types("giveway dashboard")
    replay = terminal.types("giveway simulate")
    training.reaches("cancelled")
    terminal.types("giveway stop")
    assert next(terminal.steps, None) is None

    # A replay is the same every time, so its figures are exactly those that the page shows.
    shown = blocks_of(page_named("tutorial"), "text")[-1]
    assert "Mean delay" in shown
    assert set(shown.splitlines()) <= set(replay.splitlines())
    assert "WARNING" not in reader.machine.home.log.read_text()
