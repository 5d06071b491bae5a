"""A throwaway Slurm of one node with 8 GPUs, on loopback, tuned to start jobs at once."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import eventually, free_port

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "sinfo", "squeue")
_PATH = f"{os.environ['PATH']}:/usr/sbin"


def is_installed():
    return all(shutil.which(name, path=_PATH) for name in PROGRAMS)


def _configure(folder, gpus):
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    settings = {
        "ClusterName": "bench",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={folder}/munge.sock",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        # By default a job is given all the memory, so that only one runs at a time.
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "GresTypes": "gpu",
        "MailProg": "/bin/true",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={4 * gpus} Gres=gpu:{gpus}",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{gpus - 1}]\n")
    for number in range(gpus):
        (folder / f"gpu{number}").symlink_to(os.devnull)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o400)


@contextlib.contextmanager
def running_slurm(gpus):
    """The environment that its commands need."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        _configure(folder, gpus)
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}
        log = cleanup.enter_context((folder / "log").open("w"))

        def start(*words):
            daemon = subprocess.Popen(words, env=environment, stdout=log, stderr=log, cwd=folder)
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.terminate)

        def is_idle():
            asked = ["sinfo", "--noheader", "--format=%T"]
            return subprocess.run(asked, env=environment, capture_output=True).stdout == b"idle\n"

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        eventually((folder / "munge.sock").exists, (folder / "log").read_text)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        eventually(is_idle, (folder / "log").read_text)
        yield environment
