"""This module translates between Giveway's ids, such as `7.3-10`, and Slurm's: `7_[3-10]`."""

import re
from typing import NamedTuple

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.task_numbers import TaskNumbers

_ID = r"([1-9][0-9]{0,8})(?:[._]\[?([-0-9,:]+)\]?|(\+[0-9]{1,3}))?"


class Target(NamedTuple):
    """A Target is what an id names: a job, a whole array, or some of an array's tasks."""

    job: str
    tasks: TaskNumbers | None = None

    @property
    def id(self) -> str:
        return self.job if self.tasks is None else f"{self.job}.{self.tasks}"

    @property
    def number(self) -> int:
        """Slurm counts its jobs in the order of their submission."""
        return int(self.job.partition("+")[0])

    @property
    def slurm_id(self) -> str:
        if self.tasks is None:
            return self.job
        if len(self.tasks) == 1:
            return f"{self.job}_{self.tasks}"
        return f"{self.job}_[{without_steps(self.tasks)}]"


def parse_id(job_id: str) -> Target:
    """Read an id in either form. No other text can reach a command in the place of an id."""
    match = re.fullmatch(_ID, job_id)
    if not match:
        raise UserError(f"{quoted(job_id)} is not a job's id on Slurm. Write 7, 7.3 or 7.3-10.")
    job, tasks, component = match.groups("")
    try:
        return Target(job + component, TaskNumbers.parse(tasks) if tasks else None)
    except ValueError as error:
        raise UserError(f"{error}.") from None


def without_steps(numbers: TaskNumbers) -> str:
    """Of Slurm's commands, only sbatch takes a range with a step."""
    parts = str(numbers).split(",")
    return ",".join(",".join(map(str, TaskNumbers.parse(p))) if ":" in p else p for p in parts)
