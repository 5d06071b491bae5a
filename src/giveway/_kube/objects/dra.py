"""These structs are the objects of Dynamic Resource Allocation, in the group `resource.k8s.io`.

The API server drops the fields of a feature that is off, so a field's presence is what counts.
"""

from datetime import datetime
from typing import Any

from msgspec import field

from giveway._kube.objects.affinity import NodeSelector
from giveway._kube.objects.core import Opaque
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object, ObjectMeta
from giveway._kube.objects.quantity import Quantity, ResourceList

FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
"""This annotation marks a claim that a scheduler has made for a pod's extended resources."""
MOST_DEVICES_PER_CLAIM = 32
MOST_PODS_PER_CLAIM = 256


# What drivers publish.


class CapacityRange(ApiStruct):
    """These are the amounts that may be taken of a capacity: `min`, and whole steps above it."""

    min: Quantity = 0
    max: Quantity | None = None
    step: Quantity | None = None


class CapacityRequestPolicy(ApiStruct):
    """This says how much of a capacity one claim may take, and takes if it does not say."""

    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: CapacityRange | None = None


class DeviceCapacity(ApiStruct):
    """This is how much a device has of something, such as memory."""

    value: Quantity = 0
    request_policy: CapacityRequestPolicy | None = None


class DeviceCounter(ApiStruct):
    """This is an amount that several devices draw on, such as the memory of a card that is cut."""

    value: Quantity = 0


class CounterSet(ApiStruct):
    """A counter set names the counters of one physical thing."""

    name: str = ""
    counters: dict[str, DeviceCounter] = {}


class CounterConsumption(ApiStruct):
    """This is what a device takes of one counter set while it is allocated."""

    counter_set: str = ""
    counters: dict[str, DeviceCounter] = {}


class DeviceTaint(ApiStruct):
    """A taint keeps a device from the requests that do not tolerate it."""

    key: str = ""
    value: str = ""
    effect: str = ""


class KubeDevice(ApiStruct):
    """This is one device that a DRA driver offers."""

    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}
    """Each value is under the name of its type, as in `{"type": {"string": "gpu"}}`."""
    capacity: dict[str, DeviceCapacity] = {}
    consumes_counters: tuple[CounterConsumption, ...] = ()
    node_name: str = ""
    node_selector: NodeSelector | None = None
    """These two are set only if its slice leaves the choice of nodes to each device."""
    taints: tuple[DeviceTaint, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False
    node_allocatable_resources: dict[str, Opaque] = {}
    node_allocatable_resource_mappings: dict[str, Opaque] = {}
    """These two are names, in different releases, for what it takes of a node's CPUs or memory."""
    basic: "KubeDevice | None" = None
    """Before version v1beta2, all but the name was nested in this."""


class ResourcePool(ApiStruct):
    """This names the pool that a slice is a part of, and says how many slices make it up."""

    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class ResourceSliceSpec(ApiStruct):
    """This lists some devices or counters of one pool, and says which nodes can reach them."""

    driver: str = ""
    pool: ResourcePool = field(default_factory=ResourcePool)
    node_name: str = ""
    node_selector: NodeSelector | None = None
    devices: tuple[KubeDevice, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class ResourceSlice(Object):
    """A ResourceSlice is how a DRA driver publishes devices."""

    spec: ResourceSliceSpec = field(default_factory=ResourceSliceSpec)


# What administrators declare.


class DeviceTaintSelector(ApiStruct):
    """This selects the devices that have all of the names that it states."""

    driver: str | None = None
    pool: str | None = None
    device: str | None = None


class DeviceTaintRuleSpec(ApiStruct):
    """This is a taint, and the devices that get it. With no selector, none does."""

    device_selector: DeviceTaintSelector | None = None
    taint: DeviceTaint = field(default_factory=DeviceTaint)


class DeviceTaintRule(Object):
    """A DeviceTaintRule taints devices without changing their slices."""

    spec: DeviceTaintRuleSpec = field(default_factory=DeviceTaintRuleSpec)


class CelSelector(ApiStruct):
    """This is an expression in CEL that is true of the devices that it selects."""

    expression: str = ""


class DeviceSelector(ApiStruct):
    """A selector says which devices would do. CEL is the only kind that there is so far."""

    cel: CelSelector | None = None


class DeviceConfiguration(ApiStruct):
    """This is meant for a driver. In a claim, it may be limited to some `requests`."""

    requests: tuple[str, ...] = ()
    opaque: dict[str, Any] | None = None


class DeviceClassSpec(ApiStruct):
    """This says which devices are of a class, and how their driver is to set them up."""

    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[DeviceConfiguration, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object):
    """A DeviceClass is a kind of device that requests ask for by name."""

    spec: DeviceClassSpec = field(default_factory=DeviceClassSpec)


# What users ask for.


class DeviceToleration(ApiStruct, omit_defaults=True):
    """A toleration lets a request have devices with a matching taint."""

    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class CapacityRequirements(ApiStruct, omit_defaults=True):
    """This is what a request takes of a device that is shared, and the least that another has."""

    requests: ResourceList = {}


class ExactDeviceRequest(ApiStruct, omit_defaults=True):
    """This asks for devices of one class. It has a name if it is one of several alternatives."""

    name: str = ""
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequirements | None = None


class KubeDeviceRequest(ApiStruct, omit_defaults=True):
    """This is one request of a claim, which is met in one way or in the first of several."""

    name: str = ""
    exactly: ExactDeviceRequest | None = None
    first_available: tuple[ExactDeviceRequest, ...] = ()


class DeviceConstraint(ApiStruct):
    """This ties together the devices of some requests, or of all if it lists none."""

    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(ApiStruct, omit_defaults=True):
    """This is all that a claim asks for."""

    requests: tuple[KubeDeviceRequest, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[DeviceConfiguration, ...] = ()


class ResourceClaimSpec(ApiStruct):
    """This is the part of a claim that cannot change."""

    devices: DeviceClaim = field(default_factory=DeviceClaim)


class ResourceClaimTemplateSpec(ApiStruct):
    """This is what each claim that is made from a template asks for."""

    spec: ResourceClaimSpec = field(default_factory=ResourceClaimSpec)


class ResourceClaimTemplate(Object):
    """From a ResourceClaimTemplate, Kubernetes makes a claim for each pod that names it."""

    spec: ResourceClaimTemplateSpec = field(default_factory=ResourceClaimTemplateSpec)


# What they are given.


class DeviceRequestAllocationResult(ApiStruct):
    """This names one device that has been allocated to a claim."""

    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    share_id: str | None = field(default=None, name="shareID")
    consumed_capacity: ResourceList = {}

    @property
    def id(self) -> str:
        return f"{self.driver}/{self.pool}/{self.device}"


class DeviceAllocationResult(ApiStruct):
    """This lists the devices that have been allocated to a claim."""

    results: tuple[DeviceRequestAllocationResult, ...] = ()


class AllocationResult(ApiStruct):
    """This is what has been allocated to a claim, and which nodes can use it. None means all."""

    devices: DeviceAllocationResult = field(default_factory=DeviceAllocationResult)
    node_selector: NodeSelector | None = None
    allocation_timestamp: datetime | None = None


class ClaimConsumer(ApiStruct, omit_defaults=True):
    """This names something that may use a claim, which is nearly always a pod."""

    api_group: str = ""
    resource: str = ""
    name: str = ""
    uid: str = ""


class DeviceCondition(ApiStruct):
    """This is one fact that a driver reports about an allocated device."""

    type: str = ""
    status: str = ""
    message: str = ""


class AllocatedDeviceStatus(ApiStruct):
    """This is a driver's report on one allocated device, or on one share of it."""

    driver: str = ""
    pool: str = ""
    device: str = ""
    share_id: str | None = field(default=None, name="shareID")
    conditions: tuple[DeviceCondition, ...] | None = None


class ResourceClaimStatus(ApiStruct):
    """This says which devices a claim has, and which pods may use them."""

    allocation: AllocationResult | None = None
    reserved_for: tuple[ClaimConsumer, ...] = ()
    devices: tuple[AllocatedDeviceStatus, ...] = ()


class ClaimMeta(ObjectMeta):
    """This is a claim's metadata, with the finalizers that a scheduler has to add to."""

    finalizers: tuple[str, ...] = ()


class ResourceClaim(Object):
    """A ResourceClaim is a request for devices, which one or more pods use."""

    metadata: ClaimMeta = field(default_factory=ClaimMeta)
    spec: ResourceClaimSpec = field(default_factory=ResourceClaimSpec)
    status: ResourceClaimStatus = field(default_factory=ResourceClaimStatus)

    @property
    def results(self) -> tuple[DeviceRequestAllocationResult, ...]:
        allocation = self.status.allocation
        return allocation.devices.results if allocation else ()

    @property
    def path(self) -> str:
        return f"{claims_path(self.metadata.namespace)}/{self.metadata.name}"


def claims_path(namespace: str) -> str:
    return f"/apis/{_GROUP}/v1/namespaces/{namespace}/resourceclaims"


_GROUP = "resource.k8s.io"

# The scheduler allocates in version v1 alone.
SLICES = Kind("resourceslices", ResourceSlice, _GROUP, optional=True)
CLAIMS = Kind("resourceclaims", ResourceClaim, _GROUP, optional=True)
CLAIM_TEMPLATES = Kind("resourceclaimtemplates", ResourceClaimTemplate, _GROUP, optional=True)
DEVICE_CLASSES = Kind("deviceclasses", DeviceClass, _GROUP, optional=True)
TAINT_RULES = Kind(
    "devicetaintrules", DeviceTaintRule, _GROUP, ("v1", "v1beta2", "v1alpha3"), optional=True
)
KINDS = (SLICES, CLAIMS, CLAIM_TEMPLATES, DEVICE_CLASSES, TAINT_RULES)

# An audit only counts, which it can do in older clusters too.
_VERSIONS = ("v1", "v1beta2", "v1beta1")
RESOURCE_SLICES = Kind("resourceslices", ResourceSlice, _GROUP, _VERSIONS)
RESOURCE_CLAIMS = Kind("resourceclaims", ResourceClaim, _GROUP, _VERSIONS)
RESOURCE_CLAIM_TEMPLATES = Kind("resourceclaimtemplates", ResourceClaimTemplate, _GROUP, _VERSIONS)
RESOURCE_CLASSES = Kind("deviceclasses", DeviceClass, _GROUP, _VERSIONS)
