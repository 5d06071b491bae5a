"""These checks refuse a command for the server's own sake, whatever the command is."""

import os

from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.state.journal import Journal
from giveway._protocol.errors import TRY_AGAIN, UserError

_MAX_JOBS_PER_USER = 50_000


def raise_if_too_many_jobs(journal: Journal, user: str, more_jobs: int) -> None:
    if more_jobs > _MAX_JOBS_PER_USER:
        raise UserError(
            f"one command can single out {_MAX_JOBS_PER_USER:,} tasks at most. Name a range."
        )
    if journal.job_count_by_user[user] + more_jobs > _MAX_JOBS_PER_USER:
        raise UserError(
            f"that would make more than {_MAX_JOBS_PER_USER:,} jobs of {user} waiting or running, "
            "which is the limit. Try again when some have ended.",
            TRY_AGAIN,
        )


def raise_if_not_stored(driver: LocalDriver, change: str) -> None:
    """Fail a command whose change is only in memory."""
    if problem := driver.store_problem:
        raise UserError(
            f"{change}, but a restart of the server would undo that, because {problem} "
            f"Make room in {driver.home.path}.",
            os.EX_IOERR,
        )
