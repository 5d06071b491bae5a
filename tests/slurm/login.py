"""A Login runs `giveway` as a user of a test's Slurm cluster, in a home folder of its own."""

import json
import os
import pwd
import shutil
import tempfile
from pathlib import Path

from tests.processes import start_giveway
from tests.support import ROOT, eventually, giveway, lacking

_SYSTEMS_PYTHON = "/usr/bin/python3"


class Login:
    """Another user may be unable to read this Python, so their jobs get the system's."""

    def __init__(self, slurm, user=None):
        self.slurm = slurm
        # Slurm fills in patterns such as %j in paths, and a shell would trip over the rest.
        self.home = Path(tempfile.mkdtemp(prefix="a %j 'home' ", dir=slurm.folder))
        self.environment = slurm.environment | {
            "HOME": str(self.home),
            "XDG_STATE_HOME": str(self.home / "state"),
            "XDG_CONFIG_HOME": str(self.home / "config"),
            "GIVEWAY_BACKEND": "slurm",
        }
        self._options = {"env": self.environment, "cwd": self.home}
        if user:
            if not os.path.exists(_SYSTEMS_PYTHON):
                lacking(_SYSTEMS_PYTHON)
            os.chown(self.home, pwd.getpwnam(user).pw_uid, -1)
            library = slurm.folder / "library"
            if not library.exists():
                shutil.copytree(ROOT / "src/giveway", library / "giveway")
            patch = f"import os, sys; sys.executable = {_SYSTEMS_PYTHON!r}"
            patch += f"; os.environ['PYTHONPATH'] = {str(library)!r}"
            self._options |= {"user": user, "patch": patch}

    def __call__(self, *words, **options):
        return giveway(*words, **self._options | options)

    def start(self, *words, **options):
        return start_giveway(map(str, words), **self._options | options)

    def ok(self, *words):
        done = self(*words)
        assert done.returncode == 0, done
        return done.stdout

    def submit(self, *words):
        return self.ok("run", "-d", *words).strip()

    def why(self, job_id):
        return json.loads(self.ok("why", job_id, "--json"))

    def reaches(self, job_id, state):
        def story():
            job = self.why(job_id)
            assert job["state"] == state or not job["ended_at"], (job, self("logs", job_id))
            return job if job["state"] == state else None

        return eventually(story, lambda: self.why(job_id))

    def prints(self, job_id, text):
        eventually(lambda: text in self.ok("logs", job_id), lambda: self("logs", job_id))
