"""These structs are a second view of pods, with only the states of their containers.

An audit and the commands read them. `Pod` has only the exit codes, so that the scheduler decodes
less, and is not woken for each step of a container's start.
"""

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object


class ContainerStateDetail(ApiStruct):
    """This says why a container is waiting, or how it terminated."""

    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(ApiStruct):
    """A container is running if it is neither waiting nor terminated."""

    waiting: ContainerStateDetail | None = None
    terminated: ContainerStateDetail | None = None


class ContainerRunStatus(ApiStruct):
    """This is the part of a container's status that says whether it runs."""

    name: str
    state: ContainerState = field(default_factory=ContainerState)
    restart_count: int = 0


class PodRunStatus(ApiStruct):
    """This is the part of a pod's status that says whether its containers run."""

    container_statuses: tuple[ContainerRunStatus, ...] = ()
    init_container_statuses: tuple[ContainerRunStatus, ...] = ()


class PodWithContainerStates(Object):
    """This is a pod, of which only the states of the containers are read."""

    status: PodRunStatus = field(default_factory=PodRunStatus)


PODS_WITH_CONTAINER_STATES = Kind("pods", PodWithContainerStates)
