"""These helpers submit the manual's batch scripts to a real Slurm, and preempt them."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from giveway._slurm import notice
from tests.support import ROOT, eventually

SCRIPT = Path(__file__).with_name("train.py")
_PAGE = (ROOT / "docs/slurm/checkpoints.md").read_text()
ONE_NODE, SEVERAL_NODES, _, BY_THE_SCRIPT = re.findall(r"```sh\n(.*?)```", _PAGE, re.DOTALL)


def add_qos(slurm):
    """Add the QOS `yielding`, whose grace no test could sit out, and `urgent`, which preempts."""
    slurm.run("sacctmgr", "-i", "add", "qos", "yielding", "GraceTime=3000")
    slurm.run("sacctmgr", "-i", "add", "qos", "urgent", "Preempt=yielding", "Priority=10")
    eventually(lambda: "QOS=urgent" in slurm.run("scontrol", "show", "assoc_mgr", "flags=qos"))


def preempt(slurm):
    """Run a job that needs every GPU, to its end."""
    urgent = slurm.submit("--qos=urgent", "-N2", "--gpus-per-node=2", script="true")
    slurm.wait_for(urgent, "COMPLETED")


def submit(slurm, *options, script=ONE_NODE, user=None, folder=None):
    folder = folder or Path(tempfile.mkdtemp(dir=slurm.folder))
    folder.chmod(0o777)
    shutil.copy(SCRIPT, folder)
    path = f"{Path(sys.executable).parent}:{slurm.environment['PATH']}"
    words = ["env", f"--chdir={folder}", f"PATH={path}", "sbatch", "--parsable", "--qos=yielding"]
    return Training(slurm, slurm.run(*words, *options, user=user, input=script).strip(), folder)


class Training:
    """A Training is a job that runs train.py in a folder of its own."""

    def __init__(self, slurm, job_id, folder):
        self.slurm, self.id, self.folder = slurm, job_id, folder

    def task(self, number):
        return Training(self.slurm, f"{self.id}_{number}", self.folder)

    def output(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def prints(self, text):
        def has_printed():
            has_ended = self.slurm.job(self.id).has_ended
            assert text in self.output() or not has_ended, self.output()
            return text in self.output()

        eventually(has_printed, self.output, patience=400)

    def trains(self, task=0, attempt=1):
        def has_taken_a_step():
            attempts = self.output().split(f"{task} begins")[attempt:]
            return attempts and f"{task} step" in attempts[0]

        eventually(has_taken_a_step, self.output)

    def listens(self):
        """Wait until the step that hears for a script without srun has set its traps."""

        def has_started():
            processes = psutil.process_iter(["name", "cwd", "status"])
            waiting = {"name": "sh", "cwd": str(self.folder), "status": psutil.STATUS_SLEEPING}
            return any(process.info == waiting for process in processes)

        eventually(has_started, self.output)

    def give_notice(self):
        self.slurm.run(*notice.notice_command(self.id))

    def is_requeued(self):
        self.slurm.release_requeued(self.id)

    def ends(self, state):
        return self.slurm.wait_for(self.id, state)

    def resumes_and_finishes(self, tasks=1):
        """Check that each task resumes where it saved, and that no line of output is lost."""
        self.is_requeued()
        for task in range(tasks):
            self.trains(task, attempt=2)
        (self.folder / "finish").touch()
        assert self.ends("COMPLETED").restarts == 1
        for task in range(tasks):
            steps = re.findall(rf"^{task} step (\d+)", self.output(), re.MULTILINE)
            assert list(map(int, steps)) == list(range(1, len(steps) + 1)), self.output()
            assert self.output().count(f"{task} finished") == 1
