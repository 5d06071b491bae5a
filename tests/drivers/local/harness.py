"""A real server in a scratch folder, driven through the command line."""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import sys

import psutil
import pytest

from giveway._protocol.client import NoServer, ask
from giveway._protocol.frames import STDOUT
from giveway._protocol.home import Home
from giveway._protocol.output_log import OutputReader
from giveway._protocol.run_files import RunFiles
from giveway._sources.nvml.reader import Nvml
from tests.drivers.local.runs.groups import remove_groups_of
from tests.processes import finish, start_giveway, start_program
from tests.support import eventually

QUICK = "preemption: {grace: 5m, min_runtime: 0, save_time: 0, restart_time: 0}\n"
"""A grace longer than any test's patience, so a test that waits it out fails."""
SHORT_GRACE = QUICK.replace("5m", "1s")
TELL = (
    'echo "$GIVEWAY_EVENT $GIVEWAY_JOB_ID $GIVEWAY_JOB_STATE $GIVEWAY_EXIT_CODE'
    ':$GIVEWAY_REASON" >> calls'
)
"""A hook's script, which adds a line to a file."""
_TRAINER = """
import os, pathlib, time
from giveway.checkpoint import give_way, has_notice
saved = pathlib.Path(os.environ["GIVEWAY_CHECKPOINT_DIR"], "step")
print("resumed from", saved.read_text() if saved.exists() else "nothing", flush=True)
has_notice()
pathlib.Path("ready").touch()
while not has_notice():
    time.sleep(0.05)
saved.write_text("attempt " + os.environ["GIVEWAY_ATTEMPT"])
give_way()
"""


class Job:
    def __init__(self, machine, job_id):
        self.machine, self.id = machine, job_id

    def report(self):
        return ask(self.machine.home, "why", job=self.id)

    def __getitem__(self, key):
        return self.report()[key]

    def reaches(self, state, attempt=None):
        def reached():
            report = self.report()
            assert report["state"] == state or report["ended_at"] is None, report
            return report["state"] == state and attempt in (None, report["attempts"])

        eventually(reached, f"job {self.id} to be {state}")
        return self

    def output(self):
        return self.machine.giveway("logs", self.id).stdout

    def standard_output(self):
        """Without standard error, which may land in the middle of a line."""
        attempts = range(1, self["attempts"] + 1)
        folders = (self.machine.home.run_folder(self.id, attempt) for attempt in attempts)
        readers = (OutputReader(RunFiles(str(folder)), pytest.fail) for folder in folders)
        return "\n".join(
            b"".join(text for channel, text in reader.read() if channel == STDOUT).decode()
            for reader in readers
        )

    def prints(self, text):
        eventually(lambda: text in self.output(), f"job {self.id} to print {text!r}")
        return self

    def exit_code(self):
        return self.machine.attempt("wait", self.id).returncode


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.home = Home(folder / "state")
        self.policy = folder / "policy.yaml"
        self.work = folder / "work"
        self.work.mkdir()
        self.work.chmod(0o777)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIVEWAY_")}
        self.environment = inherited | {
            "GIVEWAY_HOME": str(self.home.path),
            "GIVEWAY_BACKEND": "local",
        }
        self.server = None
        self.server_program = None
        self.server_patch = ""
        self._serve = []
        self._children = []

    def serve(self, gpus=4, policy=QUICK, flags=()):
        """With `gpus` of None, the server asks NVML."""
        self.policy.write_text(policy)
        self._serve = ["serve", "--policy", str(self.policy), *flags]
        self._serve += ["--virtual-gpus", str(gpus)] if gpus else []
        return self.start_again()

    def start_again(self):
        with (self.folder / "server.log").open("a") as log:
            self.server = self.start(
                *self._serve,
                program=self.server_program,
                patch=self.server_patch,
                stdout=log,
                stderr=log,
            )

        def answers():
            assert self.server.poll() is None, self.log()
            with contextlib.suppress(NoServer):
                pid = ask(self.home, "hello")["pid"]
                return self.server.pid in (pid, _parent_of(pid))

        eventually(answers, "the server")
        return self

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def log(self):
        return (self.folder / "server.log").read_text()

    def start(self, *words, environment=None, program=None, patch="", **options):
        """Start `giveway`, as `user` if one is named, or another `program` in its place."""
        pipe = subprocess.PIPE
        defaults = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, "cwd": self.work}
        options = defaults | options | {"env": self.environment | (environment or {})}
        if program:
            child = start_program([*program, *words], **options)
        else:
            child = start_giveway(words, patch=patch, **options)
        self._children.append(child)
        return child

    def attempt(self, *words, **options):
        return finish(self.start(*words, **options))

    def giveway(self, *words, **options):
        done = self.attempt(*words, **options)
        assert done.returncode == 0, done
        return done

    def submit(self, script, options="", **how):
        """Run a shell script in the background."""
        words = ["run", "-d", *shlex.split(options), "--", "sh", "-c", script]
        return Job(self, self.giveway(*words, **how).stdout.strip())

    def submit_python(self, code, options=""):
        code = f"import os, signal, sys, time\n{code}"
        return self.submit(f"exec {shlex.join([sys.executable, '-c', code])}", options)

    def train(self, options=""):
        """A job that runs until it gets notice, and then saves. It is ready for that on return."""
        job = self.submit_python(_TRAINER, f"--checkpoint on-notice {options}")
        eventually((self.work / "ready").exists, "the trainer")
        return job

    def hold(self, options="", name="go", **how):
        """A job that runs until `release`."""
        return self.submit(f"echo holding; {until(name)}", options, **how)

    def release(self, name="go"):
        (self.work / name).touch()

    def status(self, **how):
        return json.loads(self.giveway("status", "--json", "--all", **how).stdout)

    def pid_in(self, name):
        path = self.work / name
        return int(eventually(lambda: path.exists() and path.read_text().strip(), name))

    def clear_away(self):
        """End every process that was started for this folder."""
        # The server goes first, or it would start a waiting job for each that is killed.
        for child in self._children:
            with child:
                child.kill()
        self.kill_jobs()
        remove_groups_of(self.home)

    def kill_jobs(self):
        """Kill the jobs, their supervisors, and whatever else could start one."""
        # A job may be starting meanwhile, so look again until none is found.
        while found := list(filter(self._owns, psutil.process_iter())):
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _owns(self, process):
        ours = str(self.home.path)
        with contextlib.suppress(psutil.Error, OSError):
            return (
                any(word.startswith(f"{ours}/jobs") for word in process.cmdline())
                or process.environ().get("GIVEWAY_HOME") == ours
                # Only their log shows the fork server, and a supervisor that it has just forked.
                or os.readlink(f"/proc/{process.pid}/fd/2").startswith(f"{ours}/jobs")
            )
        return False


def _parent_of(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).ppid()


def read_cards():
    """Return what NVML says now."""

    async def read_once():
        nvml = Nvml()
        reading = await nvml.read()
        await nvml.aclose()
        return reading

    return asyncio.run(read_once())


def giveway_after(code):
    """The command, in a Python that runs `code` before it imports Giveway."""
    return [sys.executable, "-c", f"{code}\nfrom giveway._cli.main import main; exit(main())"]


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
