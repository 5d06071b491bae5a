"""These structs are the objects of Dynamic Resource Allocation, in the group `resource.k8s.io`."""

from typing import Any

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.objects.quantity import Quantity


class DeviceCapacity(ApiStruct):
    """This is how much a device has of something, such as memory."""

    value: Quantity = 0


class KubeDevice(ApiStruct):
    """This is one device that a DRA driver offers."""

    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}
    """Each value is under the name of its type, as in `{"type": {"string": "gpu"}}`."""
    capacity: dict[str, DeviceCapacity] = {}
    basic: "KubeDevice | None" = None
    """Before version v1beta2, the attributes and capacity were nested in this."""


class ResourceSliceSpec(ApiStruct):
    """This lists devices that one driver offers on one node."""

    driver: str = ""
    node_name: str = ""
    devices: tuple[KubeDevice, ...] = ()


class ResourceSlice(Object):
    """A ResourceSlice is how a DRA driver publishes devices."""

    spec: ResourceSliceSpec = field(default_factory=ResourceSliceSpec)


class DeviceRequestAllocationResult(ApiStruct):
    """This names one device that has been allocated to a claim."""

    driver: str = ""
    pool: str = ""
    device: str = ""


class DeviceAllocationResult(ApiStruct):
    """This lists the devices that have been allocated to a claim."""

    results: tuple[DeviceRequestAllocationResult, ...] = ()


class AllocationResult(ApiStruct):
    """This is what has been allocated to a claim."""

    devices: DeviceAllocationResult = field(default_factory=DeviceAllocationResult)


class ResourceClaimStatus(ApiStruct):
    """This says which devices a claim has, and which pods may use them."""

    allocation: AllocationResult = field(default_factory=AllocationResult)
    reserved_for: tuple[dict[str, str], ...] = ()


class ResourceClaim(Object):
    """A ResourceClaim is a request for devices, which one or more pods use."""

    status: ResourceClaimStatus = field(default_factory=ResourceClaimStatus)


_GROUP = "resource.k8s.io"
_VERSIONS = ("v1", "v1beta2", "v1beta1")
RESOURCE_SLICES = Kind("resourceslices", ResourceSlice, _GROUP, _VERSIONS)
RESOURCE_CLAIMS = Kind("resourceclaims", ResourceClaim, _GROUP, _VERSIONS)
