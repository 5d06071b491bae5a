"""This module runs a real Slurm in a private folder, on loopback, with stand-ins for GPUs."""

import contextlib
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import Commands
from giveway._slurm.notice import OLD_PREEMPT_SETTING
from tests.support import eventually, free_port, lacking

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "sinfo", "squeue")
_FOR_ACCOUNTING = ("slurmdbd", "mariadbd", "sacctmgr")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_OUTER_CLUSTER = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_")
"""Whoever runs the tests may do so in a job of their own cluster, which no test may reach."""
PREEMPTING = {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE"} | dict([OLD_PREEMPT_SETTING])


class SlurmCluster(contextlib.AbstractContextManager):
    """This cluster has the nodes n1, n2 and so on, all in the partition `gpu`.

    `settings` are added to slurm.conf, or replace what is there. None removes a setting.
    """

    def __init__(
        self, nodes=2, gpus=2, *, accounting=True, settings=None, cpus=8, memory=8000, lines=()
    ):
        for program in (*PROGRAMS, *(_FOR_ACCOUNTING if accounting else ())):
            if not shutil.which(program, path=_PATH):
                lacking(f"{program}, for Slurm")
        if os.geteuid():
            lacking("root, for Slurm")
        self.node_names = [f"n{number}" for number in range(1, nodes + 1)]
        # A socket's path must be short, and other users must be able to reach it.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.folder.chmod(0o1777)
        self._own = self.folder / "cluster"
        self._own.mkdir()
        self._own.chmod(0o755)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_OUTER_CLUSTER)
        } | {"SLURM_CONF": str(self._own / "slurm.conf"), "PATH": _PATH}
        self.cluster = Cluster(Commands(self.environment))
        self._daemons = {}
        self._settings = self._base_settings() | (self._accounting() if accounting else {})
        self._node_lines = [
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} "
            f"CPUs={cpus} RealMemory={memory} Gres=gpu:a100:{gpus}"
            for name in self.node_names
        ]
        try:
            self._write_gpus(gpus)
            self._write_settings(settings, lines)
            self.start("munged")
            if accounting:
                self.start("mariadbd")
                self.start("slurmdbd")
            self._start_scheduling()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        # slurmstepd leaves its parent, so the jobs are found by their environment.
        for name in reversed(list(self._daemons)):
            self._daemons[name].kill()
            self._daemons.pop(name).wait()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self._is_of_a_job(process):
                    for member in [process, *process.children(recursive=True)]:
                        member.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_of_a_job(self, process):
        if process.name() == "slurmstepd":
            return any(Path(file.path).parent == self._own for file in process.open_files())
        variables = process.environ()
        is_here = variables.get("SLURM_CONF") == self.environment["SLURM_CONF"]
        return is_here and "SLURM_JOB_ID" in variables

    def run(self, *words, user=None, input=None):
        """Return what one of Slurm's commands prints. It must succeed."""
        identity = {"user": user, "group": pwd.getpwnam(user).pw_gid} if user else {}
        done = subprocess.run(
            list(map(str, words)),
            env=self.environment,
            cwd=self.folder,
            input=input or "",
            capture_output=True,
            text=True,
            **identity,
        )
        assert done.returncode == 0, done
        return done.stdout

    def submit(self, *options, script="sleep 600", user=None):
        """Return the id of a new batch job."""
        text = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
        return self.run("sbatch", "--parsable", *options, user=user, input=text).strip()

    def job(self, job_id):
        [job] = self.cluster.jobs([job_id])
        return job

    def wait_for(self, job_id, *states):
        def reached():
            job = self.job(job_id)
            assert job.state in states or not job.has_ended, (job, self.output(job_id))
            return job if job.state in states else None

        return eventually(reached, lambda: f"{self.job(job_id)} to be {states}\n{self.logs()}")

    def output(self, job_id):
        name = f"slurm-{job_id}.out"
        path = next(self.folder.glob(f"*/{name}"), self.folder / name)
        return path.read_text() if path.exists() else ""

    def release_requeued(self, job_id):
        """Spare a requeued job the time for which Slurm keeps it from starting."""
        self.wait_for(job_id, "PENDING")
        # A credential made in the second in which the job's last one was revoked is refused.
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+1")

    def cancel_all(self):
        def unfinished():
            return [job for job in self.cluster.jobs() if not job.has_ended]

        if ids := {job.array_id or job.raw_id for job in unfinished()}:
            self.run("scancel", "--quiet", *ids)
        eventually(lambda: not unfinished(), unfinished)

    def configure(self, settings=None, lines=()):
        """Change slurm.conf, and restart. `lines` are added, in place of those added before."""
        for name in ("slurmctld", *self.node_names):
            self.stop(name)
        self._write_settings(settings, lines)
        self._start_scheduling()

    def logs(self):
        paths = sorted(self._own.glob("*.log"))
        return "\n".join(f"{path.name}:\n{path.read_text()[-1500:]}" for path in paths)

    def stop(self, name):
        """Stop `slurmctld`, `slurmdbd`, or the slurmd of a node such as `n1`."""
        daemon = self._daemons.pop(name)
        daemon.terminate()
        daemon.wait()

    def start(self, name):
        words, is_ready = self._daemon(name)
        with (self._own / f"{name}.out.log").open("a") as log:
            daemon = subprocess.Popen(
                words, env=self.environment, cwd=self._own, stdout=log, stderr=log
            )
        self._daemons[name] = daemon

        def has_started():
            assert daemon.poll() is None, self.logs()
            return is_ready()

        eventually(has_started, self.logs)

    def _daemon(self, name):
        """Return a daemon's command, and a function that tells whether it is ready."""
        own = self._own
        if name == "munged":
            (own / "munge.key").write_bytes(os.urandom(128))
            (own / "munge.key").chmod(0o400)
            files = [f"--{kind}-file={own}/munge.{kind}" for kind in ("key", "pid", "seed")]
            words = ["munged", "--foreground", "--force", f"--socket={own}/munge.sock", *files]
            return words, (own / "munge.sock").exists
        if name == "mariadbd":
            # With no grant tables it needs no installing. Only root can reach its socket.
            # As it starts, it removes any other MariaDB's files from its tmpdir.
            (own / "db").mkdir(mode=0o700, exist_ok=True)
            options = f"""--no-defaults --user=root --datadir={own}/db --socket={own}/db/sock
                --skip-networking --skip-grant-tables --tmpdir={own} --innodb-log-file-size=8M
                --innodb-flush-method=nosync --innodb-flush-log-at-trx-commit=0
                --innodb-doublewrite=0 --innodb-file-per-table=0 --debug-no-sync"""
            self.environment["MYSQL_UNIX_PORT"] = f"{own}/db/sock"
            self._install_database()
            return ["mariadbd", *options.split()], (own / "db/sock").exists
        if name == "slurmdbd":
            return ["slurmdbd", "-D"], lambda: _listens(self._settings["AccountingStoragePort"])
        if name == "slurmctld":
            return ["slurmctld", "-D", "-i"], lambda: _listens(self._settings["SlurmctldPort"])
        return ["slurmd", "-D", "-N", name], lambda: True

    def _install_database(self):
        """slurmdbd stores procedures, for which MariaDB needs its own tables."""
        words = ["mariadb-install-db", "--no-defaults", f"--datadir={self._own}/db"]
        words += ["--skip-test-db", "--innodb-log-file-size=8M", "--innodb-flush-method=nosync"]
        words += ["--debug-no-sync", f"--tmpdir={self._own}"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done

    def _start_scheduling(self):
        for name in ("slurmctld", *self.node_names):
            self.start(name)

        def have_registered():
            return all("unknown" not in node.states for node in self.cluster.nodes())

        eventually(have_registered, self.logs)

    def _base_settings(self):
        own = self._own
        return {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmUser": "root",
            "AuthInfo": f"socket={own}/munge.sock",
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "StateSaveLocation": own / "state",
            "SlurmdSpoolDir": own / "spool-%n",
            "SlurmctldPidFile": own / "slurmctld.pid",
            "SlurmdPidFile": own / "%n.pid",
            "SlurmdLogFile": own / "%n.log",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 100,
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "ReturnToService": 2,
            "MinJobAge": 3600,
            "GresTypes": "gpu",
            "MailProg": "/bin/true",
            "PartitionName": "gpu Nodes=ALL Default=YES",
        }

    def _accounting(self):
        own, port = self._own, free_port()
        for_slurmdbd = {
            "AuthInfo": f"socket={own}/munge.sock",
            "DbdHost": "localhost",
            "DbdAddr": "127.0.0.1",
            "DbdPort": port,
            "CommunicationParameters": "NoInAddrAny",
            "SlurmUser": "root",
            "PidFile": own / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            "StorageUser": "root",
        }
        (own / "slurmdbd.conf").write_text(_as_lines(for_slurmdbd))
        (own / "slurmdbd.conf").chmod(0o600)
        return {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": port,
            "AccountingStoragePass": own / "munge.sock",
            "AccountingStorageTRES": "gres/gpu,gres/gpu:a100",
            "AccountingStoreFlags": "job_comment",
        }

    def _write_gpus(self, gpus):
        for number in range(gpus):
            (self._own / f"gpu{number}").symlink_to(os.devnull)
        files = f"{self._own}/gpu[0-{gpus - 1}]"
        (self._own / "gres.conf").write_text(f"Name=gpu Type=a100 File={files}\n")

    def _write_settings(self, settings, lines):
        self._settings |= settings or {}
        text = "".join(f"{line}\n" for line in self._node_lines) + _as_lines(self._settings)
        (self._own / "slurm.conf").write_text(text + "".join(f"{line}\n" for line in lines))
        (self._own / "slurm.conf").chmod(0o644)


def _as_lines(settings):
    return "".join(f"{key}={value}\n" for key, value in settings.items() if value is not None)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
