"""This module works out what a request takes of a device's capacities. Amounts are thousandths."""

from collections.abc import Mapping

from giveway._kube.objects.dra import DeviceCapacity, ExactDeviceRequest
from giveway._kube.objects.quantity import thousandths

Capacities = Mapping[str, DeviceCapacity]

_MEBIBYTE = 1000 << 20
_MEASURES = ("shares", "memory")


def capacity_requested(request: ExactDeviceRequest) -> dict[str, int]:
    stated = request.capacity.requests if request.capacity else {}
    return {name: thousandths(amount) for name, amount in stated.items()}


def amounts_taken(capacities: Capacities, requested: Mapping[str, int]) -> dict[str, int] | None:
    """Return what a request takes of each capacity, or None if the device could never serve it."""
    if not requested.keys() <= capacities.keys():
        return None
    amounts = {}
    for name, capacity in capacities.items():
        amount = _rounded(capacity, requested[name]) if name in requested else _default(capacity)
        if amount is None or not 0 <= amount <= thousandths(capacity.value):
            return None
        amounts[name] = amount
    return amounts


def _default(capacity: DeviceCapacity) -> int:
    policy = capacity.request_policy
    return thousandths(capacity.value if not policy or policy.default is None else policy.default)


def _rounded(capacity: DeviceCapacity, amount: int) -> int | None:
    """Round an amount up to the next that a capacity's policy allows."""
    policy = capacity.request_policy
    if policy and (allowed := policy.valid_range):
        least = thousandths(allowed.min)
        amount = max(amount, least)
        if step := thousandths(allowed.step or 0):
            amount += (least - amount) % step
        return amount if allowed.max is None or amount <= thousandths(allowed.max) else None
    if policy and policy.valid_values:
        values = map(thousandths, policy.valid_values)
        return min((value for value in values if value >= amount), default=None)
    return amount


def share_taken(capacities: Capacities, amounts: Mapping[str, int], size: int) -> int:
    """Return what some amounts are charged as, of a GPU of this size.

    That is their larger part of its `shares` and its `memory`. It is rounded down, so that three
    thirds fit one card. A claim that takes none of either may use all of the GPU.
    """
    totals = {name: thousandths(capacity.value) for name, capacity in capacities.items()}
    totals = {name: total for name, total in totals.items() if total > 0}
    for name, total in totals.items():
        if amounts.get(name, 0) >= total and _default(capacities[name]):
            return size  # It leaves none of something that the next would need.
    measures = [name for name in totals if name.rpartition("/")[2] in _MEASURES] or list(totals)
    parts = [size * amounts[name] // totals[name] for name in measures if amounts.get(name)]
    return max(1, *parts) if parts else size


def show_quantity(amount: int) -> str:
    if amount and not amount % _MEBIBYTE:
        return f"{amount // _MEBIBYTE}Mi"
    return f"{amount}m" if amount % 1000 else str(amount // 1000)
