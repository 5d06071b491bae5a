"""These helpers run `giveway serve --slurm` on a real Slurm, with a real Prometheus."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from tests.processes import start_giveway
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.support import eventually, giveway

POLICY = """
tiers: {standard: {reclaim_idle: true}}
idle: {after: 2s, warning: %s}
preemption: {grace: %s}
"""


class Site(contextlib.ExitStack):
    """A Site is a cluster with telemetry. Each GPU is idle until a test says otherwise."""

    def __init__(self, slurm):
        super().__init__()
        self.slurm = slurm
        self.folder = Path(tempfile.mkdtemp(dir=slurm.folder))
        self.folder.chmod(0o777)
        self.published = self.folder / "status.json"
        self.exporter = self.enter_context(Exporter())
        for node in slurm.node_names:
            self.use(node, 0, 0)
            self.use(node, 1, 0)
        prometheus = Prometheus(self.folder / "prometheus", scrapes=[self.exporter.address])
        self.prometheus = self.enter_context(prometheus)

    def use(self, node, gpu, per_cent, **labels):
        unlabelled = series(UTIL, node, gpu)[:-1]
        others = {k: v for k, v in self.exporter.values.items() if not k.startswith(unlabelled)}
        self.exporter.values = others | {series(UTIL, node, gpu, **labels): per_cent}

    def serve(self, *flags, policy=POLICY % ("1s", "1s"), name="a", user=None, env=None):
        """Start a server. Those of one name have one state folder."""
        server = Server(self, name, policy, flags, user, env or {})
        self.callback(server.kill)
        return server

    def giveway(self, *words, user=None, **variables):
        """Run a command as on a login node, which has no state folder."""
        environment = self.slurm.environment | {
            "GIVEWAY_HOME": str(self.folder / "none"),
            "XDG_STATE_HOME": str(self.folder / "none"),
            "GIVEWAY_SLURM_STATUS": str(self.published),
        }
        return giveway(*words, "--slurm", env=environment | variables, user=user, cwd=self.folder)


class Server:
    """This is one `giveway serve --slurm`."""

    def __init__(self, site, name, policy, flags, user, env):
        self.home = site.folder / name
        self.ledger = self.home / "slurm/ledger.db"
        (site.folder / f"{name}.yaml").write_text(policy)
        words = ["serve", "--slurm", "--poll=1s", f"--policy={name}.yaml", *site.prometheus.flags]
        descriptor, path = tempfile.mkstemp(dir=site.folder)
        self._log = Path(path)
        self.process = start_giveway(
            [*words, *flags],
            env=site.slurm.environment | {"GIVEWAY_HOME": str(self.home)} | env,
            user=user,
            cwd=site.folder,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    def log(self):
        return self._log.read_text()

    def says(self, text, times=1):
        def has_said():
            has_exited = self.process.poll() is not None
            assert self.log().count(text) >= times or not has_exited, self.log()
            return self.log().count(text) >= times

        eventually(has_said, self.log)
        return self

    def status(self):
        path = self.home / "slurm/status.json"
        eventually(path.exists, self.log)
        return json.loads(path.read_text())

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log(), self.log()
