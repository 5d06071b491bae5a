"""This module finds out where the job runs: on one machine, in a pod, under Slurm, or alone."""

import functools
import os

from giveway._slurm.notice import VARIABLE
from giveway.checkpoint._client import LocalClient, SchedulerClient
from giveway.checkpoint._errors import CheckpointError

_POD_NOTICE_FILE = "/etc/giveway/notice"


@functools.cache
def find_client() -> SchedulerClient:
    notice_file = os.environ.get("GIVEWAY_NOTICE_FILE") or _POD_NOTICE_FILE
    if saved_file := os.environ.get("GIVEWAY_SAVED_FILE"):
        return LocalClient(notice_file, saved_file)
    if os.path.exists(notice_file):
        from giveway.checkpoint._pod_client import PodClient  # HTTP is slow to import.

        return PodClient(notice_file)
    if _wants_slurms_notice():
        from giveway.checkpoint._on_slurm.client import SlurmClient

        return SlurmClient()
    return SchedulerClient()


def _wants_slurms_notice() -> bool:
    """A job has to ask. Otherwise its signals, its folder and its requeues stay its own affair."""
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise CheckpointError(f"{VARIABLE} is {value!r}, and must be 1 or 0.")
    # `giveway run --sbatch` sets many of Slurm's variables, but names no cluster.
    return value == "1" and all(map(os.environ.get, ("SLURM_JOB_ID", "SLURM_CLUSTER_NAME")))
