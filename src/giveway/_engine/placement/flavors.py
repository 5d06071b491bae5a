"""This module finds the GPU models and slices on which a job could run, were the fleet empty."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.affinity_index import AffinityIndex
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import (
    DeviceModels,
    DeviceType,
    DeviceTypes,
    Resources,
    largest_first,
)
from giveway._engine.placement import claims, device_requests
from giveway._engine.placement.backtracking import Backtracking
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.placement.device_requests import Inventory
from giveway._engine.placement.diagnosis import count_objections
from giveway._engine.placement.scenario import Scenario
from giveway._engine.placement.topology import of_models, required_regions
from giveway._model.claims import DeviceChoice
from giveway._model.gpu_models import models_named
from giveway._model.mig import family_of
from giveway._model.reasons import (
    DevicesUnavailable,
    DomainTooSmall,
    FitsNoNode,
    NoSuchDevice,
    Reason,
    TooLarge,
)
from giveway._model.resources import (
    ALL_MODELS,
    UNPARTITIONED,
    WHOLE,
    Amounts,
    Request,
    Task,
)

_MOST_REQUESTS_CACHED = 50_000
_DEVICE_TYPES_NAMED = 8


class _EmptyFleet(Scenario):
    """An _EmptyFleet has no job. It ignores affinity, as any neighbours may yet come."""

    def _neighbours(self) -> Sequence[AffinityIndex]:
        return ()

    def _free_at_first(self, node: NodeInfo) -> Resources:
        return node.capacity


class _AllOpenFleet(_EmptyFleet):
    """In an _AllOpenFleet, even the devices that are drained or have failed take work."""

    def _models_on(self, node: NodeInfo, task: Task) -> DeviceModels:
        return [each.model if each.slice == task.slice else None for each in node.spec.devices]

    def _types_on(self, node: NodeInfo) -> DeviceTypes:
        return [DeviceType(each.model, each.slice) for each in node.spec.devices]


class Flavor(Struct, frozen=True):
    """A Flavor is one way to serve a request: on one GPU model, with one size of slice."""

    request: Request
    """The job's request, with every device request resolved."""
    models: frozenset[str]
    """More than one only if no single model could hold the job, or its claims may mix them."""
    usage: Amounts
    """What it would be charged as. For a mix of models, only the total is known."""
    gpus: int
    preference: tuple[int, ...] = ()
    """Which of its claims' choices it takes, and how alike their GPUs are. Less is better."""


class Flavors:
    """Flavors finds the flavors of each request, and caches them until the fleet changes."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found = lru_cache(_MOST_REQUESTS_CACHED)(self._find)

    def forget(self) -> None:
        self._found.cache_clear()

    def of(self, job: JobInfo) -> list[Flavor] | Reason:
        """Return the flavors that a job's limits allow, smallest first, or why there is none."""
        flavors = self._found(job.spec.request)
        if isinstance(flavors, Reason) or not job.limits:
            return flavors
        allowed = [flavor for flavor in flavors if not _past_limit(flavor, job)]
        if allowed:
            return allowed
        refusal = _past_limit(flavors[0], job)
        assert refusal is not None
        return refusal

    def could_run(self, flavor: Flavor, devices: DeviceFilter | None) -> bool:
        """Say whether one of a job's flavors would fit on these devices, if they were all free."""
        if devices is None:
            return True
        key = flavor.request, flavor.models
        if key not in devices.fits_when_empty:
            devices.fits_when_empty[key] = self._fits(flavor, _EmptyFleet, devices)
        return devices.fits_when_empty[key]

    def _find(self, request: Request) -> list[Flavor] | Reason:
        inventory = device_requests.inventory_of(self._cluster.device_counts)
        wants_gpus = any(task.devices for task in request.tasks)
        known_models = dict.fromkeys(kind.model for kind in inventory if wants_gpus)
        models = models_named(request.models, known_models)
        for task in dict.fromkeys(request.tasks):
            if choices := claims.unmatched_choices(task, models, self._cluster.nodes.values()):
                return _nothing_offered(request, choices, inventory)
            if inventory and task.devices and not _has_device_for(task, models, inventory):
                return _no_such_device(request, task, models, inventory)
        if request.gpus > (total := self._gpus_in_all(request)):
            return TooLarge(request.gpus, total)

        # A job's slowest GPU sets its pace, so it mixes models only if no one model can hold it.
        # Claims may also take those of one node as a last resort, as they would in Kubernetes.
        alone = [
            _flavor(variant, [model])
            for model in models
            for variant in self._variants(request, [model], inventory)
        ]
        feasible = [flavor for flavor in alone if self._fits(flavor, _AllOpenFleet)]
        nodes = self._cluster.nodes.values()
        if not feasible or (request.tasks[0].claims and len(models) > 1):
            mixed = [
                _flavor(variant, models)
                for variant in self._variants(request, models, inventory)
                if not feasible or claims.could_mix_models(variant, nodes)
            ]
            feasible += [flavor for flavor in mixed if self._fits(flavor, _AllOpenFleet)]
        if feasible:
            return self._usable_now(feasible)
        return self._why_none(request, models, inventory)

    def _variants(self, request: Request, models: list[str], inventory: Inventory) -> list[Request]:
        return [
            variant
            for each in device_requests.variants(request, models, inventory)
            for variant in claims.variants(each, models, self._cluster.nodes.values())
        ]

    def _gpus_in_all(self, request: Request) -> int:
        """Return the fleet's size. Slices count only for a request that could use them."""
        if request.has_device_request:
            return self._cluster.capacity[ALL_MODELS]
        counts = self._cluster.device_counts.items()
        return WHOLE * sum(count for (kind, _), count in counts if kind.slice == UNPARTITIONED)

    def _usable_now(self, feasible: list[Flavor]) -> list[Flavor] | Reason:
        """Drop whole GPUs if a slice would do, and flavors that need a device that is not open."""
        sliced = [f for f in feasible if not device_requests.falls_back_to_whole(f.request)]
        flavors = sorted(sliced or feasible, key=lambda flavor: flavor.gpus)
        cluster = self._cluster
        unavailable = cluster.capacity[ALL_MODELS] - cluster.open_capacity.get(ALL_MODELS, 0)
        if unavailable:
            flavors = [flavor for flavor in flavors if self._fits(flavor, _EmptyFleet)]
        return flavors or DevicesUnavailable(unavailable)

    def _why_none(self, request: Request, models: list[str], inventory: Inventory) -> Reason:
        cluster = self._cluster
        choices = [*([model] for model in models), models]
        resolved = (each for some in choices for each in self._variants(request, some, inventory))
        request = next(resolved, request)
        if request.topology and (label := request.topology.required):
            supply = of_models(lambda node: node.size, models)
            sizes = [sum(map(supply, nodes)) for nodes in cluster.domains(label).values()]
            largest = max(sizes, default=0)
            anywhere = _flavor(replace(request, topology=None), models)
            if largest < request.gpus or self._fits(anywhere, _AllOpenFleet):
                return DomainTooSmall(label, request.gpus, largest or None)
        task = largest_first(request)[0]
        fleet = _EmptyFleet(cluster, request, frozenset(models))
        objections = count_objections(fleet) if task.constraints or task.claims else ()
        return FitsNoNode(task.shape(), len(request.tasks), request.models, objections)

    def _fits(
        self, flavor: Flavor, fleet: type[_EmptyFleet], devices: DeviceFilter | None = None
    ) -> bool:
        scenario = fleet(self._cluster, flavor.request, flavor.models, devices=devices)
        for region in required_regions(self._cluster, flavor.request, lambda node: node.size):
            scenario.region = region
            if any(Backtracking(scenario, self._cluster.nodes.values()).arrangements()):
                return True
        return False


def _flavor(request: Request, models: list[str]) -> Flavor:
    usage = {ALL_MODELS: request.gpus}
    if len(models) == 1:
        usage[models[0]] = request.gpus
    return Flavor(
        request, frozenset(models), usage, request.gpus, claims.preference_of(request, models)
    )


def _past_limit(flavor: Flavor, job: JobInfo) -> Reason | None:
    charge = job.charge(flavor.usage, flavor.request.tasks)
    return next(filter(None, (limit.too_small_for(charge) for limit in job.limits)), None)


def _has_device_for(task: Task, models: list[str], inventory: Inventory) -> bool:
    if task.claims and task.claims.gpu_count:
        return True
    if task.device_request:
        return any(any(device_requests.resolutions(task, [model], inventory)) for model in models)
    return any((model, task.slice) in inventory for model in models)


def _nothing_offered(
    request: Request, choices: tuple[DeviceChoice, ...], inventory: Inventory
) -> NoSuchDevice:
    """A device may match and still not be usable, as when it is tainted."""
    name = " or ".join(dict.fromkeys(choice.title for choice in choices))
    if all(choice.count is None for choice in choices):
        wanted = f"a node on which its claim {name} matches devices and all of those are usable"
    else:
        wanted = f"a usable device that matches its claim {name}"
    if request.models:
        wanted += f", with GPUs of model {' or '.join(request.models)}"
    return NoSuchDevice(wanted, device_requests.describe(inventory)[:_DEVICE_TYPES_NAMED])


def _no_such_device(
    request: Request, task: Task, models: list[str], inventory: Inventory
) -> NoSuchDevice:
    profile = ""
    if task.device_request:
        wanted = str(task.device_request)
        profile = task.device_request.profile
    elif task.share == WHOLE:
        wanted = "a whole card"
    else:
        wanted = "a card that it can share"
    if request.models:
        wanted += f" of model {' or '.join(request.models)}"

    possible_profiles: list[str] = []
    if profile and all(kind.slice.profile != profile for kind in inventory):
        for model in models:
            memory = inventory.get(DeviceType(model, UNPARTITIONED), 0)
            profiles = [kind.slice.profile for kind in inventory if kind.model == model]
            if family := family_of(model, memory, profiles):
                possible_profiles += (possible.name for possible in family.profiles)
    there_are = device_requests.describe(inventory)[:_DEVICE_TYPES_NAMED]
    return NoSuchDevice(wanted, there_are, profile, tuple(dict.fromkeys(possible_profiles)))
