"""These structs are the Jobs of the API group `batch`.

The scheduler reads `BatchJob`, which has no pod template. An audit also reads `JobWithTemplate`,
to size the Jobs whose pods do not exist yet.
"""

from msgspec import field

from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
JOB_NAME = "batch.kubernetes.io/job-name"
DISRUPTION_TARGET = "DisruptionTarget"

_EXIT_CODES_OF_A_STOP = (143, 137)
"""Those of a program that SIGTERM or SIGKILL has ended."""


class OnPodCondition(ApiStruct):
    """This names a pod condition that a rule of a failure policy applies to."""

    type: str
    status: str = "True"


class OnExitCodes(ApiStruct):
    """This names the exit codes that a rule of a failure policy applies to, or does not."""

    operator: str = "In"
    values: tuple[int, ...] = ()


class PodFailurePolicyRule(ApiStruct):
    """A rule says what a Job does about failed pods that have certain conditions."""

    action: str
    on_pod_conditions: tuple[OnPodCondition, ...] | None = None
    on_exit_codes: OnExitCodes | None = None

    def matches_a_disruption(self, exit_code: int) -> bool:
        if codes := self.on_exit_codes:
            return (exit_code in codes.values) == (codes.operator == "In")
        return OnPodCondition(DISRUPTION_TARGET) in (self.on_pod_conditions or ())


class PodFailurePolicy(ApiStruct):
    """A failure policy says which failures of its pods count against a Job's backoffLimit."""

    rules: tuple[PodFailurePolicyRule, ...] = ()

    @property
    def ignores_disruptions(self) -> bool:
        return self._actions_on_a_disruption() == {"Ignore"}

    @property
    def fails_job_on_a_disruption(self) -> bool:
        return "FailJob" in self._actions_on_a_disruption()

    @property
    def can_fail_job(self) -> bool:
        return any(rule.action == "FailJob" for rule in self.rules)

    def _actions_on_a_disruption(self) -> set[str]:
        """Return what the Job may do about a pod that is stopped. The first matching rule holds."""
        return {
            next((rule.action for rule in self.rules if rule.matches_a_disruption(code)), "Count")
            for code in _EXIT_CODES_OF_A_STOP
        }


class JobSize(ApiStruct):
    """These are the fields of a Job's spec that say how many pods it runs."""

    parallelism: int = 1
    completions: int | None = None

    def wanted_pods(self, succeeded: int = 0) -> int:
        """Return how many pods the Job wants to have running, once so many have succeeded."""
        if self.completions is None:
            return 0 if succeeded else self.parallelism
        return max(0, min(self.parallelism, self.completions - succeeded))


class BatchJobSpec(JobSize):
    """This is the part of a Job's spec that the scheduler reads."""

    pod_failure_policy: PodFailurePolicy = field(default_factory=PodFailurePolicy)
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    active_deadline_seconds: int | None = None
    suspend: bool = False


class JobCondition(ApiStruct):
    """This is one condition of a Job, such as Complete."""

    type: str = ""
    status: str = ""


class BatchJobStatus(ApiStruct):
    """This is the part of a Job's status that the scheduler reads."""

    succeeded: int = 0
    failed: int = 0
    completed_indexes: str = ""
    """They are in order, as in `0-2,7`."""
    conditions: tuple[JobCondition, ...] = ()

    def has(self, condition: str) -> bool:
        return JobCondition(condition, "True") in self.conditions

    @property
    def has_finished(self) -> bool:
        return self.has("Complete") or self.has("Failed")


class BatchJob(Object):
    """This is a Job, as the scheduler reads it."""

    spec: BatchJobSpec = field(default_factory=BatchJobSpec)
    status: BatchJobStatus = field(default_factory=BatchJobStatus)

    @property
    def most_pods_at_once(self) -> int:
        """How many pods it may have running from now on."""
        if self.spec.completions is None:
            # It makes no new pod once one has succeeded, but the others go on running.
            return self.spec.parallelism
        return self.spec.wanted_pods(self.status.succeeded)

    @property
    def has_a_retry_left(self) -> bool:
        spec = self.spec
        return self.status.failed < spec.backoff_limit and spec.backoff_limit_per_index != 0


class JobSpecWithTemplate(JobSize):
    """This is a Job's size, with the template of its pods."""

    template: Pod = field(default_factory=Pod)


class JobTemplateSpec(Object):
    """This is the template from which a controller, such as JobSet's, makes Jobs."""

    spec: JobSpecWithTemplate = field(default_factory=JobSpecWithTemplate)


class SuspendableJobSpec(JobSpecWithTemplate):
    """This adds whether the Job is suspended, as Kueue keeps it until it is admitted."""

    suspend: bool = False


class JobStatusWithPods(BatchJobStatus):
    """This adds how many pods a Job has."""

    active: int = 0


class JobWithTemplate(Object):
    """This is a Job, with enough to tell which pods it still has to make."""

    spec: SuspendableJobSpec = field(default_factory=SuspendableJobSpec)
    status: JobStatusWithPods = field(default_factory=JobStatusWithPods)


JOBS = Kind("jobs", BatchJob, "batch")
JOBS_WITH_TEMPLATES = Kind("jobs", JobWithTemplate, "batch")
