"""This package submits jobs from Python. A job is a command, or a call of a function.

    from giveway import jobs

    job = jobs.submit(["python", "train.py"], gpus=2, tier="experiment")
    job.wait()

    with jobs.Executor(gpus=1, at_once=4) as pool:
        scores = list(pool.map(train, rates))

Only the names in `__all__` are public. docs/researcher/python.md is the manual.
"""

from giveway.jobs._errors import JobError, JobFailed
from giveway.jobs._executor import Executor
from giveway.jobs._future import Future
from giveway.jobs._job import Job
from giveway.jobs._submit import submit

__all__ = ["Executor", "Future", "Job", "JobError", "JobFailed", "submit"]
