"""This helper gives DRA objects to the translation as a driver would, with no cluster."""

import time

import msgspec

from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects import dra
from giveway._kube.translate.dra.allocation import allocation_of
from giveway._kube.translate.dra.offers import Offers
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import Node
from tests.drivers.kubernetes.harness.devices import (
    GPU_DRIVER,
    claim_spec,
    device_class,
    nvidia_classes,
    resource_slice,
)

ANY = "any"
"""Every device is of this class, which needs no CEL."""
NVIDIA = "device.attributes['gpu.nvidia.com']"


def spec_of(*requests, **fields):
    return msgspec.convert(claim_spec(*requests, **fields), dra.ResourceClaimSpec)


def allocated(allocation):
    return msgspec.convert({"status": {"allocation": allocation}}, dra.ResourceClaim)


class Fleet:
    def __init__(self):
        self.cache = InformerCache(None, dra.KINDS)
        self.offers = Offers()
        self.inventory = self.offers.inventory
        self.lister = Lister(self.cache)
        self.put(dra.DEVICE_CLASSES, device_class(ANY))

    def with_nvidia_classes(self, *, extended=False):
        for each in nvidia_classes():
            if not extended:
                each["spec"].pop("extendedResourceName", None)
            self.put(dra.DEVICE_CLASSES, each)
        return self

    def put(self, kind, *manifests, gone=False):
        """Store objects, and return the nodes and keys that change once all is matched."""
        for manifest in manifests:
            self.cache.store(kind, msgspec.convert(manifest, kind.type), gone=gone)
        self.offers.apply(self.cache, self.cache.take_changes())
        return self.settle()

    def publish(self, node, devices, counters=(), driver=GPU_DRIVER):
        spec = {"nodeName": node, "devices": devices, "sharedCounters": list(counters)}
        return self.put(dra.SLICES, resource_slice(f"{node}-{driver}", driver, node, **spec))

    def settle(self):
        nodes, keys = self.offers.take_changes()
        while self.offers.is_busy:
            time.sleep(0.01)
            changes = self.offers.take_changes()
            nodes |= changes.nodes
            keys |= changes.keys
        return nodes, keys

    def claims(self, *requests, **fields):
        specs = [("c", spec_of(*requests, **fields))]
        try:
            return self.offers.claims_of(specs, self.lister)
        except NotSchedulable:
            self.settle()
            return self.offers.claims_of(specs, self.lister)

    def refusal(self, *requests, **fields):
        try:
            self.claims(*requests, **fields)
        except NotSchedulable as error:
            return f"{error.reason}: {error}"
        return None

    def node(self, name="a", devices=(), **labels):
        return self.offers.with_devices(Node(name, devices, labels=tuple(labels.items())))

    def offered(self, request, node="a", **fields):
        """Return a node's offers for one request, by the device's name."""
        [[choice]] = self.claims(request, **fields).requests
        offers = self.node(node).offers.get(choice.key, ())
        return {offer.device.rpartition("/")[2]: offer for offer in offers}

    def allocation(self, spec, given, node="a", driver=GPU_DRIVER):
        """`given` lists pairs of a request and the name of a device."""
        claimed = [ClaimedDevice(f"c/{way}", f"{driver}/{node}/{name}") for way, name in given]
        return allocation_of(self.inventory, self.lister, "c", spec, claimed, node)
