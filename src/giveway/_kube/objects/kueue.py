"""These structs are Kueue's ClusterQueues and Cohorts, in the group `kueue.x-k8s.io`."""

from collections.abc import Iterator

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, LabelSelector, Object
from giveway._kube.objects.quantity import Quantity

GROUP = "kueue.x-k8s.io"
QUEUE_NAME_LABEL = f"{GROUP}/queue-name"


class KueueResourceQuota(ApiStruct):
    """This is a queue's quota of one resource, in one flavor."""

    name: str
    nominal_quota: Quantity = 0
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class FlavorQuotas(ApiStruct):
    """These are a queue's quotas in one ResourceFlavor."""

    name: str = ""
    resources: tuple[KueueResourceQuota, ...] = ()


class ResourceGroup(ApiStruct):
    """A resource group lists the flavors in which a queue may have a set of resources."""

    flavors: tuple[FlavorQuotas, ...] = ()


class FairSharing(ApiStruct):
    """This holds the weight that counts when queues compete to borrow."""

    weight: Quantity = 1


class QuotaSpec(ApiStruct):
    """This is the spec of a ClusterQueue or a Cohort: its quotas, and the cohort that it is in."""

    resource_groups: tuple[ResourceGroup, ...] = ()
    fair_sharing: FairSharing = field(default_factory=FairSharing)
    namespace_selector: LabelSelector = field(default_factory=LabelSelector)
    # A ClusterQueue names its cohort, and a Cohort its parent. Newer versions add "Name" to each.
    cohort: str = ""
    cohort_name: str = ""
    parent: str = ""
    parent_name: str = ""

    @property
    def parent_cohort(self) -> str | None:
        return self.cohort or self.cohort_name or self.parent or self.parent_name or None

    def quotas(self) -> Iterator[tuple[str, KueueResourceQuota]]:
        """Yield each quota, with the name of its flavor."""
        for group in self.resource_groups:
            for flavor in group.flavors:
                for quota in flavor.resources:
                    yield flavor.name, quota


class ResourceUsage(ApiStruct):
    """This is how much of one resource a queue's admitted workloads use, in one flavor."""

    name: str
    total: Quantity = 0


class FlavorUsage(ApiStruct):
    """This is what a queue's admitted workloads use in one ResourceFlavor."""

    resources: tuple[ResourceUsage, ...] = ()


class ClusterQueueStatus(ApiStruct):
    """This says what a ClusterQueue uses, and how many workloads wait in it."""

    flavors_usage: tuple[FlavorUsage, ...] = ()
    pending_workloads: int = 0


class ClusterQueue(Object):
    """A ClusterQueue is a pool of quota, from which Kueue admits workloads."""

    spec: QuotaSpec = field(default_factory=QuotaSpec)
    status: ClusterQueueStatus = field(default_factory=ClusterQueueStatus)


class Cohort(Object):
    """A Cohort is a group of ClusterQueues that lend to each other. It may add quota of its own."""

    spec: QuotaSpec = field(default_factory=QuotaSpec)


CLUSTER_QUEUES = Kind("clusterqueues", ClusterQueue, GROUP, ("v1beta2", "v1beta1"))
