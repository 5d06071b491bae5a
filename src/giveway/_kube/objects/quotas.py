"""These structs are ResourceQuotas, which cap what the pods of a namespace may request."""

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.objects.quantity import ResourceList


class ResourceQuotaStatus(ApiStruct):
    """This holds a quota's limits, and how much of each is in use."""

    hard: ResourceList = {}
    used: ResourceList = {}


class ResourceQuota(Object):
    """A ResourceQuota makes the API server refuse pods that would take a namespace past it."""

    status: ResourceQuotaStatus = field(default_factory=ResourceQuotaStatus)


RESOURCE_QUOTAS = Kind("resourcequotas", ResourceQuota)
