"""These structs are KubeRay's RayJobs, each of which makes a RayCluster for one run."""

from msgspec import field

from giveway._kube.objects.core import Opaque
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object

FINISHED = ("Complete", "Failed", "ValidationFailed")
"""These are the values of `jobDeploymentStatus` after which a RayJob does not run again."""


class DeletionPolicy(ApiStruct):
    """This says what KubeRay deletes after one outcome, such as success."""

    policy: str = ""


class DeletionStrategy(ApiStruct):
    """This says what KubeRay deletes once the job has finished."""

    deletion_rules: tuple[Opaque, ...] = ()
    on_success: DeletionPolicy = field(default_factory=DeletionPolicy)
    on_failure: DeletionPolicy = field(default_factory=DeletionPolicy)


class RayJobSpec(ApiStruct):
    """These are the fields that decide whether a RayJob can be run again."""

    backoff_limit: int = 0
    active_deadline_seconds: int | None = None
    pre_running_deadline_seconds: int | None = None
    submission_mode: str = ""
    deletion_strategy: DeletionStrategy = field(default_factory=DeletionStrategy)


class RayJobStatus(ApiStruct):
    """This says how far a RayJob has come, and how often it has failed."""

    job_deployment_status: str = ""
    failed: int = 0


class RayJob(Object):
    """A RayJob runs one entry point on a RayCluster."""

    spec: RayJobSpec = field(default_factory=RayJobSpec)
    status: RayJobStatus = field(default_factory=RayJobStatus)

    @property
    def has_finished(self) -> bool:
        """By default, its cluster is then left running."""
        return self.status.job_deployment_status in FINISHED


RAYJOBS = Kind("rayjobs", RayJob, "ray.io", optional=True)
