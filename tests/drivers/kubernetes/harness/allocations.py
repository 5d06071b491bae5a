"""This module checks every version of every claim, as the API server does not.

It shares no code with the product, and reads only what the API server has.
"""

import bisect
import contextlib
import http.client
import itertools
import json
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from fractions import Fraction

from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.kubelets import holds_a_place

FINALIZER = "resource.kubernetes.io/delete-protection"
_UNITS = {"": 1, "m": Fraction(1, 1000)}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}


def amount(quantity):
    number, unit = re.fullmatch(r"([\d.]+(?:e\d+)?)(\D*)", quantity).groups()
    return Fraction(number) * _UNITS[unit]


def results_of(claim):
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def id_of(result):
    return f"{result['driver']}/{result['pool']}/{result['device']}"


def holders_of(claim):
    """The uids of the pods for which a claim is reserved."""
    return [each["uid"] for each in claim.get("status", {}).get("reservedFor", ())]


def claim_names_of(pod):
    status = pod["status"]
    entries = [*pod["spec"].get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())]
    entries.append(status.get("extendedResourceClaimStatus", {}))
    return [each["resourceClaimName"] for each in entries if "resourceClaimName" in each]


def _version(found):
    return int(found["metadata"]["resourceVersion"])


def _pool_of(result):
    return f"{result['driver']}/{result['pool']}"


class Allocations:
    """This watches the claims. `history` has every version of each, in the server's order."""

    def __init__(self, api):
        self._api = api
        self.history = []
        self._devices = {}
        self._counters = {}
        self._stopped = False
        self._connection = None
        listed = api.call("GET", path_of("resourceclaims"))
        self._version = _version(listed)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopped = True
        while self._thread.is_alive():
            with contextlib.suppress(AttributeError, OSError):
                self._connection.sock.shutdown(socket.SHUT_RDWR)
            self._thread.join(0.05)

    def _watch(self):
        while not self._stopped:
            with contextlib.suppress(OSError, ValueError, Refused, http.client.HTTPException):
                self._connection = self._api.connect()
                path = f"{path_of('resourceclaims')}?watch=1&resourceVersion={self._version}"
                self._connection.request("GET", path, None, self._api.headers)
                with contextlib.closing(self._connection):
                    for event in map(json.loads, self._connection.getresponse()):
                        if event.get("type") in ("ADDED", "MODIFIED", "DELETED"):
                            event["object"]["metadata"].pop("managedFields", None)
                            self.history.append((event["type"], event["object"]))
                            self._version = _version(event["object"])
            time.sleep(0.05)

    def is_current(self):
        """Say whether the watch has brought the present version of every claim."""
        claims = self._api.items("resourceclaims")
        seen = {each["metadata"]["uid"] for _, each in list(self.history)}
        return all(_version(c) <= self._version for c in claims if c["metadata"]["uid"] in seen)

    def note_slice(self, spec):
        """Remember a slice's devices and counters, which may be withdrawn before the check."""
        pool = f"{spec['driver']}/{spec['pool']['name']}"
        for device in spec.get("devices", ()):
            node = device.get("nodeName") or spec.get("nodeName")
            self._devices[f"{pool}/{device['name']}"] = device | {"nodeName": node}
        for each in spec.get("sharedCounters", ()):
            for name, counter in each["counters"].items():
                self._counters[f"{pool}/{each['name']}/{name}"] = amount(counter["value"])

    def given_twice(self):
        """Describe each time that a device, a counter or a capacity was given out past its size."""
        for each in self._api.items("resourceslices"):
            self.note_slice(each["spec"])
        problems = []
        by_pool = defaultdict(dict)
        pools_of = {}
        for change, claim in list(self.history):
            uid = claim["metadata"]["uid"]
            for pool in pools_of.pop(uid, ()):
                del by_pool[pool][uid]
            if change != "DELETED":
                pools_of[uid] = set(map(_pool_of, results_of(claim)))
                for pool in pools_of[uid]:
                    by_pool[pool][uid] = claim
                    problems += self.excess(pool, by_pool[pool].values())
        return list(dict.fromkeys(problems))

    def excess(self, pool, claims):
        used = Counter()
        sizes = dict(self._counters)
        users = defaultdict(list)
        in_use = set()
        for claim in claims:
            for result in results_of(claim):
                device_id = id_of(result)
                if _pool_of(result) != pool or result.get("adminAccess"):
                    continue
                if (device := self._devices.get(device_id)) is None:
                    yield f"{device_id} does not exist"
                    continue
                takes = {}
                if device.get("allowMultipleAllocations") and "shareID" in result:
                    for name, capacity in device.get("capacity", {}).items():
                        key = f"{device_id}/{name}"
                        sizes[key] = amount(capacity["value"])
                        takes[key] = amount(result["consumedCapacity"][name])
                else:
                    sizes[device_id] = takes[device_id] = 1
                # A shared device takes its counters once, however many shares it has.
                for each in () if device_id in in_use else device.get("consumesCounters", ()):
                    for name, counter in each["counters"].items():
                        takes[f"{pool}/{each['counterSet']}/{name}"] = amount(counter["value"])
                in_use.add(device_id)
                used.update(takes)
                for key in takes:
                    users[key].append(claim["metadata"]["name"])
        for key, total in used.items():
            if total > sizes[key]:
                yield f"{key} was given to {', '.join(sorted(users[key]))}"

    def bound_without_devices(self, pod_history):
        """Describe each pod that was bound while a claim of its own was not ready for it there."""
        versions = defaultdict(list)
        for change, claim in list(self.history):
            meta = claim["metadata"]
            state = {} if change == "DELETED" else claim
            versions[meta["namespace"], meta["name"]].append((_version(claim), state))
        problems = []
        waiting = set()
        for _, pod in list(pod_history):
            meta, node = pod["metadata"], pod["spec"].get("nodeName")
            if not node:
                waiting.add(meta["uid"])
            elif meta["uid"] in waiting:
                waiting.remove(meta["uid"])
                for name in claim_names_of(pod):
                    known = versions[meta["namespace"], name]
                    place = bisect.bisect(known, _version(pod), key=lambda each: each[0])
                    claim = known[place - 1][1] if place else {}
                    if fault := self._unready(claim, meta["uid"], node):
                        problems.append(f"{meta['name']} was bound to {node}, but {name} {fault}")
        return problems

    def _unready(self, claim, uid, node):
        if uid not in holders_of(claim):
            return "was not reserved for it"
        if FINALIZER not in claim["metadata"].get("finalizers", ()):
            return "had no finalizer"
        true = {
            (id_of(device), condition["type"])
            for device in claim["status"].get("devices", ())
            for condition in device.get("conditions") or ()
            if condition["status"] == "True"
        }
        for result in results_of(claim):
            if self._devices.get(id_of(result), {}).get("nodeName") not in (None, node):
                return f"had {id_of(result)}"
            if any((id_of(result), c) not in true for c in result.get("bindingConditions", ())):
                return f"still waited for {id_of(result)}"
        return None

    def was_freed(self, name):
        """Say whether a claim has ever lost its devices."""
        versions = [each for _, each in list(self.history) if each["metadata"]["name"] == name]
        has_devices = [bool(results_of(each)) for each in versions]
        return (True, False) in itertools.pairwise(has_devices)

    def leaks(self):
        """Name the claims that hold devices now, for no pod or for one that has no node."""
        claims = self._api.items("resourceclaims")
        running = {pod["metadata"]["uid"] for pod in self._api.items("pods") if holds_a_place(pod)}
        return [
            claim["metadata"]["name"]
            for claim in claims
            if "allocation" in claim.get("status", {})
            and not (holders_of(claim) and running.issuperset(holders_of(claim)))
        ]
