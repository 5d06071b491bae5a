"""These structs are KubeRay's RayJobs, each of which makes a RayCluster for one run."""

from msgspec import field

from giveway._kube.objects.core import Opaque
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object


class DeletionStrategy(ApiStruct):
    """This says what KubeRay deletes once the job has finished."""

    deletion_rules: tuple[Opaque, ...] = ()


class RayJobSpec(ApiStruct):
    """These are the fields that decide whether a RayJob can be run again."""

    backoff_limit: int = 0
    active_deadline_seconds: int | None = None
    submission_mode: str = ""
    deletion_strategy: DeletionStrategy = field(default_factory=DeletionStrategy)


class RayJob(Object):
    """A RayJob runs one entry point on a RayCluster."""

    spec: RayJobSpec = field(default_factory=RayJobSpec)


RAYJOBS = Kind("rayjobs", RayJob, "ray.io", optional=True)
