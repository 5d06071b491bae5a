"""This module judges one allocation by the rules of the API's reference.

It shares no code with the product, and reads only what the API server has.
"""

import itertools
import math
from collections import Counter, defaultdict

from tests.drivers.kubernetes.harness.allocations import amount, id_of, results_of

TWICE_IN_A_REQUEST = "one request has a device twice"
INCOMPLETE_POOL = "a device is from an incomplete pool"
NOT_DISTINCT = "distinctAttribute is broken"


def ways_of(request):
    """Return a request's alternatives, best first, by the names that results give them."""
    if "exactly" in request:
        return {request["name"]: request["exactly"]}
    return {f"{request['name']}/{each['name']}": each for each in request["firstAvailable"]}


def _covers(entry, way):
    requests = entry.get("requests")
    return not requests or way in requests or way.split("/")[0] in requests


def _is_tolerated(taint, tolerations):
    return any(
        each.get("effect") in (None, taint["effect"])
        and each.get("key") in (None, taint["key"])
        and (each["operator"] == "Exists" or each.get("value") == taint.get("value"))
        for each in tolerations
    )


def _taken(capacity, asked):
    """Return what a request takes of a capacity. It is infinite if the policy allows none."""
    policy = capacity.get("requestPolicy", {})
    if asked is None:
        return amount(policy.get("default", capacity["value"]))
    if "validValues" in policy:
        return min((v for v in map(amount, policy["validValues"]) if v >= asked), default=math.inf)
    if "validRange" in policy:
        least, most, step = (amount(policy["validRange"][key]) for key in ("min", "max", "step"))
        rounded = least + step * max(0, math.ceil((asked - least) / step))
        return rounded if rounded <= most else math.inf
    return asked


class Rules:
    """Rules knows a cluster's slices and classes. `meanings` has a function for each selector."""

    def __init__(self, api, meanings):
        self._meanings = meanings
        self._classes = {c["metadata"]["name"]: c["spec"] for c in api.items("deviceclasses")}
        slices = [each["spec"] for each in api.items("resourceslices")]
        published = Counter((each["driver"], each["pool"]["name"]) for each in slices)
        self.devices = {}
        for each in slices:
            driver, pool = each["driver"], each["pool"]
            is_complete = published[driver, pool["name"]] == pool["resourceSliceCount"]
            about = {"driver": driver, "node": each.get("nodeName"), "is_complete": is_complete}
            for device in each["devices"]:
                self.devices[f"{driver}/{pool['name']}/{device['name']}"] = device | about
        rules = api.get("/apis/resource.k8s.io/v1alpha3/devicetaintrules") or {"items": []}
        for spec in (rule["spec"] for rule in rules["items"]):
            if device := self.devices.get(id_of(spec["deviceSelector"])):
                device["taints"] = [*device.get("taints", ()), spec["taint"]]

    def faults(self, claim, node):
        """Describe all that is wrong with a claim's allocation, whatever other claims hold."""
        spec, allocation = claim["spec"]["devices"], claim["status"]["allocation"]
        given = defaultdict(list)
        for result in results_of(claim):
            given[result["request"]].append(result)
        chosen = {}
        for request in spec["requests"]:
            met = {way: each for way, each in ways_of(request).items() if way in given}
            if len(met) != 1:
                yield f"{request['name']} is met in {len(met)} ways"
            chosen |= met
        if chosen.keys() != given.keys():
            yield "a result is for no request"
        for way, request in chosen.items():
            yield from self._faults_of_request(request, given[way], node)
        for constraint in spec.get("constraints", ()):
            bound = [each for way in chosen if _covers(constraint, way) for each in given[way]]
            yield from self._faults_of_constraint(constraint, bound)
        for way, request in chosen.items():
            of_class = self._classes[request["deviceClassName"]].get("config", ())
            due = [("FromClass", each["opaque"]) for each in of_class]
            due += [("FromClaim", c["opaque"]) for c in spec.get("config", ()) if _covers(c, way)]
            copied = allocation["devices"].get("config", ())
            own = [(c["source"], c["opaque"]) for c in copied if _covers(c, way)]
            # kube-scheduler repeats an entry for each request that it names.
            if [entry for entry, _ in itertools.groupby(own)] != due:
                yield "the configuration is not copied as it is stated"
        if any(self.devices[id_of(result)]["node"] for result in results_of(claim)):
            by_name = {"key": "metadata.name", "operator": "In", "values": [node]}
            if allocation.get("nodeSelector") != {
                "nodeSelectorTerms": [{"matchFields": [by_name]}]
            }:
                yield "it is not tied to its node"

    def _faults_of_request(self, request, results, node):
        ids = sorted(map(id_of, results))
        suitable = {
            device_id
            for device_id, device in self.devices.items()
            if device["node"] in (node, None) and self._suits(device, request)
        }
        if len(set(ids)) < len(ids):
            yield TWICE_IN_A_REQUEST
        if not suitable.issuperset(ids):
            yield "a device does not suit its request"
        if len(ids) != (len(suitable) if request["allocationMode"] == "All" else request["count"]):
            yield "a request has the wrong number of devices"
        tolerations = request.get("tolerations", [])
        for result in results:
            device = self.devices[id_of(result)]
            if not device["is_complete"]:
                yield INCOMPLETE_POOL
            if not all(_is_tolerated(taint, tolerations) for taint in device.get("taints", ())):
                yield "a taint is not tolerated"
            if result.get("adminAccess", False) != request.get("adminAccess", False):
                yield "admin access is not as it was asked for"
            is_shared = device.get("allowMultipleAllocations", False)
            consumed = {key: amount(n) for key, n in result.get("consumedCapacity", {}).items()}
            due = self._amounts(device, request) if is_shared else {}
            if consumed != due or ("shareID" in result) != is_shared:
                yield "a share is not as it was asked for"

    def _suits(self, device, request):
        facts = {"driver": device["driver"]}
        facts |= {
            key: v for key, typed in device.get("attributes", {}).items() for v in typed.values()
        }
        sizes = {key: amount(each["value"]) for key, each in device.get("capacity", {}).items()}
        of_class = self._classes[request["deviceClassName"]]["selectors"]
        selectors = [each["cel"]["expression"] for each in of_class + request.get("selectors", [])]
        return (
            all(self._meanings[each](facts | sizes) for each in selectors)
            and request.get("capacity", {}).get("requests", {}).keys() <= sizes.keys()
            and all(n <= sizes[key] for key, n in self._amounts(device, request).items())
        )

    def _amounts(self, device, request):
        asked = {k: amount(n) for k, n in request.get("capacity", {}).get("requests", {}).items()}
        return {key: _taken(c, asked.get(key)) for key, c in device.get("capacity", {}).items()}

    def _faults_of_constraint(self, constraint, results):
        name = constraint.get("matchAttribute") or constraint["distinctAttribute"]
        values = []
        for result in results:
            attributes = self.devices[id_of(result)].get("attributes", {})
            values.append(attributes.get(name.removeprefix(f"{result['driver']}/")))
        wanted = min(1, len(values)) if "matchAttribute" in constraint else len(values)
        if None in values or len(set(map(str, values))) != wanted:
            yield "matchAttribute is broken" if "matchAttribute" in constraint else NOT_DISTINCT
