"""This module finds out where the job runs: on one machine, in a pod, under Slurm, or alone."""

import functools
import os

from giveway.checkpoint._client import LocalClient, SchedulerClient

_POD_NOTICE_FILE = "/etc/giveway/notice"


@functools.cache
def find_client() -> SchedulerClient:
    notice_file = os.environ.get("GIVEWAY_NOTICE_FILE") or _POD_NOTICE_FILE
    if saved_file := os.environ.get("GIVEWAY_SAVED_FILE"):
        return LocalClient(notice_file, saved_file)
    if os.path.exists(notice_file):
        from giveway.checkpoint._pod_client import PodClient  # HTTP is slow to import.

        return PodClient(notice_file)
    # `giveway run --sbatch` sets many of Slurm's variables, but names no cluster.
    if os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_CLUSTER_NAME"):
        from giveway.checkpoint._on_slurm.client import SlurmClient

        return SlurmClient()
    return SchedulerClient()
