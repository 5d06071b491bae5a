"""This module chooses which models of Slurm a comparison replays, and compares their results."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._protocol.errors import UserError
from giveway._sources.records import History
from giveway.whatif._changes import Changes, mean_delays
from giveway.whatif._schedulers import SLURM, SLURM_YOUNGEST, SLURMS

_NAME_IS_TAKEN = "a policy is named like a model of Slurm. To replay both, rename its file."


class SlurmComparison(msgspec.Struct):
    """This is where Slurm stands, set up from a policy. Its fields are report keys."""

    baseline: str
    """The model of Slurm that has the shorter mean delay."""
    policy: str
    """The policy that its settings are made from."""
    jobs_without_time_limit: int
    from_today: Changes | None
    """None if today is the baseline itself or that policy, or if nothing else was replayed."""
    to_policy: Changes | None
    """How the delays change from the baseline to Giveway. None if nothing else was replayed."""


class SlurmModels:
    """These are the models of Slurm in one comparison. They are set up from its first policy."""

    def __init__(
        self, history: History, policies: Sequence[str], today: str | None, is_asked: bool | None
    ) -> None:
        """With `is_asked` of None, they are replayed for Slurm's own history, or to be today."""
        self._policy = policies[0]
        self._today = today
        is_wanted = is_asked
        if is_wanted is None:
            is_wanted = today in SLURMS or history.format.startswith("sacct")
        is_taken = any(policy in SLURMS for policy in policies)
        if is_asked and is_taken:
            raise UserError(f"--compare-slurm: {_NAME_IS_TAKEN}")
        self._models = () if is_taken else SLURMS
        self.names = self._models if is_wanted else ()
        """The models to replay."""
        self.notes = [_NAME_IS_TAKEN] if is_wanted and is_taken else []

    def is_needless(self, name: str, outcomes: Mapping[str, ScheduleOutcome]) -> bool:
        """The order of victims makes no difference if there are none."""
        if name != SLURM_YOUNGEST or name == self._today or name not in self._models:
            return False
        return SLURM in outcomes and not any(outcomes[SLURM].preemptions or ())

    def compare(
        self,
        outcomes: Mapping[str, ScheduleOutcome],
        today: str | None,
        scenario: Scenario,
        changes: Callable[[ScheduleOutcome, ScheduleOutcome], Changes],
    ) -> SlurmComparison | None:
        """Set the better model between today and the policy. Return None if none was replayed."""
        replayed = [name for name in self._models if name in outcomes]
        if not replayed:
            return None
        first, last = mean_delays(outcomes[replayed[0]].delays, outcomes[replayed[-1]].delays)
        best = replayed[-1] if (last or 0) < (first or 0) else replayed[0]
        from_today = None
        if today and today not in (best, self._policy):
            from_today = changes(outcomes[today], outcomes[best])
        return SlurmComparison(
            baseline=best,
            policy=self._policy,
            jobs_without_time_limit=sum(not traced.job.time_limit for traced in scenario.jobs),
            from_today=from_today,
            to_policy=changes(outcomes[best], outcomes[self._policy]) if today else None,
        )
