"""This module says how a job gets notice under Slurm, for all who ask for it, send it or hear it.

Notice is SIGURG. Slurm signals every process of a step: launchers, shells and data loaders too.
SIGUSR1 would kill those, and SIGTERM makes torchrun kill its workers. SIGURG is ignored by a
process that has no handler. So it may be sent to any job, and no job has to opt in to get it.

With VARIABLE set, a script that uses `giveway.checkpoint` saves on that signal, and then requeues
its own job. Any other job runs on, so whoever gives notice ends the job once the grace is over.
"""

SIGNAL = "URG"

VARIABLE = "GIVEWAY_SLURM_NOTICE"
"""A job sets this to 1, since Slurm does not tell a job which --signal it was submitted with."""

SECONDS_BEFORE_LIMIT = 120
"""This is the usual notice of a time limit. Slurm may give up to a minute more."""
MAX_SECONDS_BEFORE_LIMIT = 65_535

LISTENING_STEP = "giveway-notice"
"""Slurm signals steps alone. A script that srun did not start hears through a step of this name."""

# Without one of these in slurm.conf, a QOS's GraceTime starts with SIGTERM, whatever the job's
# --signal says. With no GraceTime there is no notice, but for the KillWait that follows SIGTERM.
PREEMPT_SETTING = ("PreemptParameters", "send_user_signal")
"""This setting exists from Slurm 23.02."""
OLD_PREEMPT_SETTING = ("SlurmctldParameters", "preempt_send_user_signal")
"""This is the same in 22.05. Later releases, up to 26.05 at least, still accept it."""

HARMLESS_NOTICE = f"--signal={SIGNAL}@0"
"""With this, a job that cannot save outlasts its grace, and Slurm then requeues it.

Without it the job dies of SIGTERM, and before 24.05 a job that ends in its grace is not requeued.
"""


def notice_command(job_id: str) -> list[str]:
    """Return the command that gives a running job notice. An array's task is named as `7_2`.

    It signals every step. With `--full`, Slurm 22.05 would signal the batch script in their place.
    """
    return ["scancel", f"--signal={SIGNAL}", job_id]


def script_notice_command(job_id: str) -> list[str]:
    """Return the command that signals the batch script alone, which is how `run`'s jobs hear."""
    return ["scancel", "--batch", f"--signal={SIGNAL}", job_id]


def requeue_command(job_id: str) -> list[str]:
    """Return the command that requeues a batch job, but only if it still runs.

    Without `Incomplete`, it would bring back a job that has just ended or been cancelled. Slurm
    starts the job again after two minutes at the earliest.
    """
    return ["scontrol", "requeue", "Incomplete", job_id]
