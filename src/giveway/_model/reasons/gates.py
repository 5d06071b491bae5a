"""These reasons say why a job is outside the queue, and why it joins it."""

from giveway._model.reasons.base import Reason, name_jobs
from giveway._protocol.units import show_duration


class OnHold(Reason, frozen=True, tag="on-hold"):
    """A user has put the job on hold."""

    by: str

    def describe(self, now: float) -> str:
        return f"{self.by} has put it on hold, until 'giveway release'"


class AwaitingJobs(Reason, frozen=True, tag="dependency"):
    """The job is to run after others."""

    after: tuple[str, ...]
    after_any: tuple[str, ...]

    def describe(self, now: float) -> str:
        needs = [f"{name_jobs(self.after)} to succeed"] if self.after else []
        needs += [f"{name_jobs(self.after_any)} to end"] if self.after_any else []
        return f"it waits for {', and for '.join(needs)}"


class NotBefore(Reason, frozen=True, tag="not-before"):
    """The job's owner has named a time for it to join the queue."""

    until: float

    def describe(self, now: float) -> str:
        return f"it is to begin in {show_duration(self.until - now)}"


class AwaitingRetry(Reason, frozen=True, tag="back-off"):
    """The job has failed, and pauses before it is tried again."""

    until: float
    retry: int
    retries: int

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it failed, and retry {self.retry} of {self.retries} is due in {left}"


class AwaitingTasks(Reason, frozen=True, tag="sweep-turn"):
    """The job is a task of a sweep, and other tasks go before it."""

    sweep: str
    at_once: int | None

    def describe(self, now: float) -> str:
        cap = f", which runs {self.at_once:,} at once" if self.at_once else ""
        return f"it waits for its turn in sweep {self.sweep}{cap}"


class Eligible(Reason, frozen=True, tag="eligible"):
    """The job's gate is open."""

    def describe(self, now: float) -> str:
        return "nothing holds it back, so it joins the queue"
