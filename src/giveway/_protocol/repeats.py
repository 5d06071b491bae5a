"""This module words why `rerun` or `resume` finds nothing to queue again."""

from giveway._protocol.errors import UserError


def nothing_to_repeat(
    job_id: str, *, has_ended: bool, is_group: bool, is_resume: bool
) -> UserError:
    """`is_group` says that the id names a sweep, or several of its tasks."""
    if has_ended:
        return UserError(f"job {job_id} is done. To repeat it: giveway rerun {job_id}")
    if is_group:
        unfinished = " unfinished" if is_resume else ""
        return UserError(f"no task of {job_id} has ended{unfinished} so far.")
    return UserError(
        f"job {job_id} has not ended. To stop it and queue it again: giveway requeue {job_id}"
    )
