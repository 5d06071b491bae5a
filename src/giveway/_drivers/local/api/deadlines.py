"""This module checks a job's deadline and its escalation, for `run` and for `update`."""

import time

from giveway._model.job import Job
from giveway._policy.admission import may_use, tier_for
from giveway._policy.schema import Policy
from giveway._protocol.dates import show_moment
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration


def raise_if_past(deadline: float) -> None:
    if deadline <= time.time():
        raise UserError(f"the deadline, {show_moment(deadline)}, has passed. Give a later one.")


def check_time_limit(job: Job) -> None:
    if job.deadline is not None and job.time_limit is None:
        raise UserError(
            "a deadline needs a time limit, which says how early the job has to start. "
            "Add --time-limit."
        )


def check_escalation(policy: Policy, job: Job) -> None:
    """Refuse a promotion that could never be made. One to the job's own tier is only needless."""
    if job.escalate_to is None:
        return
    if job.deadline is None:
        raise UserError("--escalate is for a job with a deadline. Add --deadline.")
    tier = tier_for(policy, job.team, job.escalate_to)
    if tier.name == job.tier:
        return
    if not is_above(policy, tier.name, job.tier):
        raise UserError(
            f"--escalate needs a tier above the job's own, '{job.tier}'. {_advice(policy, job)}"
        )
    if tier.max_time_limit is not None and (job.time_limit or 0) > tier.max_time_limit:
        raise UserError(
            f"the job could not be promoted to tier '{tier.name}', which allows a time limit of "
            f"only {show_duration(tier.max_time_limit)}. Lower --time-limit, or do not escalate."
        )


def needless_escalation_warning(policy: Policy, job: Job) -> str:
    return (
        f"the job is in tier '{job.tier}' already, so --escalate will promote nothing. "
        f"{_advice(policy, job)}"
    )


def _advice(policy: Policy, job: Job) -> str:
    usable = [tier.name for tier in policy.tiers if may_use(policy, job.team, tier)]
    advice = []
    if lower := [name for name in usable if is_above(policy, job.tier, name)]:
        advice.append(
            f"To wait in a lower tier until it needs this one: --tier {lower[0]} "
            f"--escalate {job.tier}."
        )
    if higher := [name for name in usable if is_above(policy, name, job.tier)]:
        advice.append(f"The tiers above it are: {', '.join(higher)}.")
    return " ".join(advice) or "Its team may use no other tier."


def is_above(policy: Policy, tier: str, other: str) -> bool:
    names = [each.name for each in policy.tiers]
    return tier in names and other in names and names.index(tier) < names.index(other)


def nearness_warnings(job: Job) -> list[str]:
    """Warn of a new job that cannot have all of its time limit, even if it starts at once."""
    if job.deadline is None or job.time_limit is None:
        return []
    left = job.deadline - time.time()
    if left >= job.time_limit:
        return []
    return [
        f"the deadline is in {show_duration(left)}, and the time limit is "
        f"{show_duration(job.time_limit)}. The job meets it only if it ends early."
    ]
