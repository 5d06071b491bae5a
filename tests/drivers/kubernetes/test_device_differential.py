"""Giveway places a pod with claims whenever the real kube-scheduler does, and always validly.

Each generated pod is tried with both. Some stay, so that later ones find devices taken by either.
With `-s`, each test prints how its cases ended.
"""

import contextlib
import itertools
import os
import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.allocations import id_of, results_of
from tests.drivers.kubernetes.harness.client import Refused
from tests.drivers.kubernetes.harness.cluster import Pod
from tests.drivers.kubernetes.harness.device_cases import MEANINGS, DeviceCases
from tests.drivers.kubernetes.harness.device_rules import (
    INCOMPLETE_POOL,
    NOT_DISTINCT,
    TWICE_IN_A_REQUEST,
    Rules,
    ways_of,
)
from tests.drivers.kubernetes.harness.devices import GPU_DRIVER
from tests.support import eventually

FIRST_SEED = int(os.environ.get("GIVEWAY_TEST_SEED", 0))
WIDE = [pytest.param(FIRST_SEED + n, 50, marks=pytest.mark.slow) for n in range(1, 9)]
MOST_RESIDENTS = 5
THEIRS, OURS = "default-scheduler", "giveway"
THEIR_FAULTS = {TWICE_IN_A_REQUEST, INCOMPLETE_POOL, NOT_DISTINCT}
"""kube-scheduler 1.34 makes such allocations. Any other fault of its would be the checker's."""
LATER_ALL = "All, in an alternative after the first, is mixed up with another"
"""Its selectors' verdicts are cached for the alternative before, and it goes on with the first."""
NOT_LOCAL = "a device that several nodes can reach"
MIXED_MODELS = "cards of two models, asked for as a resource"
BOTH_WAYS = "GPUs both as a resource and through a shared claim"


class Case(NamedTuple):
    specs: list
    gpus: int
    """Asked for as an extended resource."""
    joins: list
    """The names of residents' claims that it shares."""


class Outcome(NamedTuple):
    pod: Pod
    node: str | None
    claims: list
    """Its own, as they were once it had a node or was refused."""


class Trials:
    """This tries pods with either scheduler, and judges what they get."""

    def __init__(self, dra):
        self._dra = dra
        self._rules = Rules(dra.api, MEANINGS)
        self._serials = itertools.count()
        self.residents = []
        dra.allocations.given_twice()  # It reads the slices as the server has stored them.

    def run(self, scheduler, case, must_fit=False):
        dra, name = self._dra, f"p{next(self._serials)}"
        own = [f"{name}-{number}" for number in range(len(case.specs))]
        for claim, spec in zip(own, case.specs, strict=True):
            body = {"metadata": {"name": claim}, "spec": spec}
            dra.api.create("resourceclaims", body, dra.cluster.namespace())
        fields = devices.claiming(named=own + case.joins, gpus=case.gpus)
        pod = dra.cluster.submit(name, 0, schedulerName=scheduler, **fields)

        def is_decided():
            found = pod.condition()
            is_refused = found and found.get("reason") != "WaitingForClaim" and not must_fit
            return is_refused or found.get("status") == "True"

        eventually(is_decided, lambda: f"a node for {case}, not {pod.condition()}")
        node = pod.node
        claims = [each for each in dra.claims_of(pod) if each["metadata"]["name"] not in case.joins]
        return Outcome(pod, node, claims)

    def remove(self, outcome):
        api = self._dra.api
        api.delete(outcome.pod.path, gracePeriodSeconds=0)

        def is_gone(path):
            with contextlib.suppress(Refused):
                api.patch(path, {"metadata": {"finalizers": None}})
            api.delete(path)
            return not api.get(path)

        paths = [self._dra.path(claim["metadata"]["name"]) for claim in outcome.claims]
        eventually(lambda: all(map(is_gone, paths)), "its claims to go")

    def faults(self, case, outcome):
        faults = [f for claim in outcome.claims for f in self._rules.faults(claim, outcome.node)]
        held = [claim for each in (*self.residents, outcome) for claim in each.claims]
        for pool in {id_of(r).rpartition("/")[0] for r in _results(outcome)}:
            if any(self._dra.allocations.excess(pool, held)):
                faults.append("a device is given past its size")
        for resident in self.residents:
            is_joined = resident.claims and resident.claims[0]["metadata"]["name"] in case.joins
            if is_joined and resident.node != outcome.node:
                faults.append("it is not on the node of a claim that it shares")
        if case.gpus and len(self._cards(outcome)) != case.gpus:
            faults.append("it has the wrong number of cards")
        return sorted(set(faults))

    def _cards(self, outcome):
        cards = (r for r in _results(outcome) if r["driver"] == GPU_DRIVER)
        return [self._rules.devices[id_of(result)] for result in cards]

    def excuse(self, case, theirs):
        """Say why Giveway need not do as kube-scheduler has done, if that is so."""
        if faults := self.faults(case, theirs):
            if THEIR_FAULTS.issuperset(faults):
                return faults[0]
            modes = [way.get("allocationMode") for way in _later_alternatives(case)]
            assert "All" in modes, (faults, theirs)
            return LATER_ALL
        if not all(self._rules.devices[id_of(result)]["node"] for result in _results(theirs)):
            return NOT_LOCAL
        held = (claim for resident in self.residents for claim in resident.claims)
        joined = (r for c in held if c["metadata"]["name"] in case.joins for r in results_of(c))
        if case.gpus and any(r["driver"] == GPU_DRIVER and "adminAccess" not in r for r in joined):
            return BOTH_WAYS
        models = {card["attributes"]["productName"]["string"] for card in self._cards(theirs)}
        return MIXED_MODELS if case.gpus and len(models) > 1 else None


def _later_alternatives(case):
    requests = (each for spec in case.specs for each in spec["devices"]["requests"])
    return [way for request in requests for way in request.get("firstAvailable", ())[1:]]


def _results(outcome):
    return [result for claim in outcome.claims for result in results_of(claim)]


def choices_of(outcome):
    """How far down each list of alternatives a pod's claims have gone."""
    return [
        position
        for claim in outcome.claims
        for request in claim["spec"]["devices"]["requests"]
        for position, way in enumerate(ways_of(request))
        if len(ways_of(request)) > 1 and way in (each["request"] for each in results_of(claim))
    ]


def compare(trials, case, keeper):
    """Try a case with both, and say how it ended. The `keeper`'s pod stays, if it has a node."""
    theirs = trials.run(THEIRS, case)
    excuse = theirs.node and trials.excuse(case, theirs)
    trials.remove(theirs)
    must_fit = bool(theirs.node) and not excuse
    try:
        ours = trials.run(OURS, case, must_fit)
    except AssertionError as error:
        # kube-scheduler chooses at random, so the seed alone cannot bring this state back.
        held = [(each.node, _results(each)) for each in trials.residents]
        error.add_note(f"kube-scheduler gave {theirs.node}, {_results(theirs)}, beside {held}")
        raise
    assert not (ours.node and trials.faults(case, ours)), (trials.faults(case, ours), ours)
    assert not must_fit or choices_of(ours) <= choices_of(theirs), (ours, theirs)

    kept = ours
    if keeper == THEIRS and must_fit:
        trials.remove(ours)
        kept = trials.run(THEIRS, case)
    if keeper and kept.node and not trials.excuse(case, kept):
        trials.residents.append(kept)
    else:
        trials.remove(kept)
    if ours.node:
        return "both" if theirs.node else "only Giveway"
    return f"only kube-scheduler: {excuse}" if theirs.node else "neither"


@pytest.mark.parametrize(("seed", "cases"), [(0, 12), *WIDE])
@pytest.mark.parametrize("gates", ["dra", "alpha_dra"])
def test_claims_are_placed_whenever_kube_scheduler_places_them(request, gates, seed, cases):
    dra = request.getfixturevalue(gates)
    cluster, chance = dra.cluster, random.Random(seed)
    cluster.namespace("a", **{"resource.kubernetes.io/admin-access": "true"})
    generator = DeviceCases(chance, alpha=gates == "alpha_dra")
    generator.build(dra)
    cluster.plane.start_kube_scheduler()
    request.addfinalizer(lambda: cluster.plane.end("kube-scheduler"))
    cluster.set_policy(preemption={"enabled": False}).serve()
    trials = Trials(dra)
    endings = Counter()

    for _ in range(cases):
        shared = [each.claims[0]["metadata"]["name"] for each in trials.residents if each.claims]
        joins = chance.sample(shared, 1) if shared and chance.random() < 0.1 else []
        joins = [name for name in joins if "extended" not in name]
        keeper = None if joins else chance.choice([None, THEIRS, OURS])
        endings[compare(trials, Case(*generator.pod(), joins), keeper)] += 1
        if len(trials.residents) > MOST_RESIDENTS:
            trials.remove(trials.residents.pop(chance.randrange(MOST_RESIDENTS)))

    for resident in trials.residents:
        trials.remove(resident)
    print("ENDINGS", gates, seed, dict(endings))
    assert endings["both"] >= cases // 5, "too few pods fit for the comparison to mean much"
