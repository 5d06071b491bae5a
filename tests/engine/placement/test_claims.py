"""A task's claims get devices that suit them, and every rule of scheduling applies to those."""

import itertools
import random

import pytest
from msgspec.structs import replace

from giveway._model import events
from giveway._model.claims import ClaimedDevice, DeviceOffer
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import WHOLE, Binding, DeviceState
from tests.engine.claims import claiming, has_room, meets, offering, random_claims, random_node
from tests.engine.harness import Cluster


def fleet(cluster, *nodes, **shape):
    for number, models in enumerate(nodes):
        cluster.set_node(offering(f"n{number}", models, **shape))


def claim(cluster, *requests, same=None, distinct=None, gpus=0, **traits):
    claims = claiming(*requests, same=same, distinct=distinct)
    return cluster.submit(gpus=gpus, claims=claims, **traits)


def without_card(node, card):
    offers = {key: tuple(o for o in some if o.gpu != card) for key, some in node.offers.items()}
    return replace(node, devices=tuple(d for d in node.devices if d.id != card), offers=offers)


def test_a_claim_gets_only_devices_that_match(cluster):
    fleet(cluster, "AABB")

    job = claim(cluster, "2 B")

    assert job.claimed == ["gpu-2", "gpu-3"]
    assert job.view.gpus == 2 * WHOLE


def test_a_claim_that_nothing_matches_says_so(cluster):
    fleet(cluster, "AA")

    assert "usable device that matches its claim r0/0" in claim(cluster, "1 B").reason.describe(0)
    assert "all of those are usable" in claim(cluster, "all B").reason.describe(0)
    assert "GPUs of model B," in claim(cluster, "1 gpu", models=("B",)).reason.describe(0)


def test_the_device_that_a_gang_lacks_beside_its_gpus_is_named(cluster):
    fleet(cluster, "AAAA", nics=1)

    gang = claim(cluster, "1 gpu", "1 nic", tasks=2)
    assert "there are devices for only one r1/0" in gang.reason.describe(0)


def test_a_claim_whose_devices_are_taken_says_so(cluster):
    fleet(cluster, "AAAA", nics=1)
    claim(cluster, "1 gpu", "1 nic")

    assert "suit r1/0 are in use" in claim(cluster, "1 gpu", "1 nic").reason.describe(0)


def test_the_first_choice_is_taken_while_it_is_free_though_it_is_larger(cluster):
    fleet(cluster, "AA", "BB")

    first, second = (claim(cluster, "2 A or 1 B") for _ in range(2))

    assert (first.nodes, len(first.claimed)) == (["n0"], 2)
    assert (second.nodes, len(second.claimed)) == (["n1"], 1)


def test_all_takes_every_match_and_waits_while_one_is_taken(cluster):
    fleet(cluster, "AAAA")
    small = claim(cluster, "1 gpu")
    job = claim(cluster, "all gpu")
    assert job.waiting

    cluster.finish(small)

    assert job.view.gpus == 4 * WHOLE


def test_a_gpu_and_a_nic_are_given_on_one_root_if_that_can_be_done(cluster):
    fleet(cluster, "AAAA", nics=2)
    claim(cluster, "1 nic")

    assert claim(cluster, "1 gpu", "1 nic").claimed == ["gpu-2", "nic-1"]


def test_single_gpus_fill_a_root_so_that_a_pair_finds_one_whole(cluster):
    fleet(cluster, "AAAAAA")
    first, _, _ = (claim(cluster, "1 gpu") for _ in range(3))
    cluster.finish(first)
    claim(cluster, "1 gpu")

    assert claim(cluster, "2 gpu").claimed == ["gpu-4", "gpu-5"]


def test_a_task_may_have_ordinary_gpus_beside_a_claim(cluster):
    fleet(cluster, "AAAA", nics=1)

    job = claim(cluster, "1 nic", gpus=4)

    assert (job.devices, job.claimed) == ([0, 1, 2, 3], ["nic-0"])


def test_partitions_of_one_card_are_charged_as_their_sum_and_keep_the_whole_card_out(cluster):
    fleet(cluster, "A", cut=(0,))

    job = claim(cluster, "2 1g", "1 2g", same="card")

    assert (job.devices, job.view.gpus) == ([0], WHOLE)
    assert claim(cluster, "1 gpu").waiting


def test_a_partition_waits_for_its_counters_though_the_card_has_room(cluster):
    fleet(cluster, "A", cut=(0,))
    claim(cluster, "1 2g")

    assert claim(cluster, "1 2g").waiting
    assert claim(cluster, "1 1g").running


def test_shares_fill_one_card_before_the_next(cluster):
    fleet(cluster, "AA")

    jobs = [claim(cluster, "1 quarter") for _ in range(5)]

    assert [job.devices for job in jobs] == [[0]] * 4 + [[1]]


def test_a_teams_limit_counts_claimed_gpus(cluster):
    fleet(cluster, "AAAA")
    cluster.team("a", limit=2)
    claim(cluster, "2 gpu")

    assert claim(cluster, "1 gpu").waiting


def test_a_teams_limit_on_slices_counts_claimed_ones_whatever_they_were_asked_as(cluster):
    fleet(cluster, "AA", cut=(0, 1))
    cluster.team("a", mig_limit={"1g.10gb": 2})
    first = claim(cluster, "2 1g")

    named, any_slice = claim(cluster, "1 1g"), claim(cluster, "1 slice")
    assert "2 MIG 1g.10gb slices" in named.reason.describe(0)
    assert [each.profile for each in any_slice.placement[0].claimed] == ["2g.20gb"]
    assert "2 MIG 1g.10gb slices" in claim(cluster, "3 1g").reason.describe(0)

    cluster.finish(first)
    assert named.running


def test_a_higher_tier_takes_its_teams_limit_on_slices_from_a_lower_one(cluster):
    fleet(cluster, "A", cut=(0,))
    cluster.team("a", mig_limit={"1g.10gb": 1})
    lower = claim(cluster, "1 1g", tier="experiment")
    cluster.restart()

    job = claim(cluster, "1 1g", tier="critical")
    cluster.advance("1m")

    assert (job.running, lower.running) == (True, False)


def test_slices_of_one_request_differ_in_size_only_if_they_have_to(cluster):
    fleet(cluster, "A", cut=(0,))
    node = cluster.nodes["n0"]
    even = claim(cluster, "2 slice")
    assert even.claimed == ["gpu-0-1g-0", "gpu-0-1g-1"]
    cluster.finish(even)

    cluster.set_node(replace(node, offers={"slice": node.offers["slice"][3:]}))

    assert claim(cluster, "2 slice").view.gpus == 3 * WHOLE // 4


def test_gpus_of_one_task_differ_in_model_only_if_they_have_to(cluster):
    fleet(cluster, "AB", "BB")

    assert [claim(cluster, "2 gpu").nodes for _ in range(2)] == [["n1"], ["n0"]]


def test_a_search_that_gives_up_says_so(cluster):
    # Each card has room for one such slice, which no count shows.
    fleet(cluster, "A" * 14, cut=range(14))

    assert "the search for its devices gave up" in claim(cluster, "15 2g").reason.describe(0)


def test_a_search_that_gives_up_only_on_the_empty_node_says_so_too(cluster):
    fleet(cluster, "A" * 14, cut=range(14))
    assert claim(cluster, "14 gpu").running

    assert "the search for its devices gave up" in claim(cluster, "15 2g").reason.describe(0)


@pytest.mark.parametrize(("requests", "runs"), [(8, True), (40, False)])
def test_very_many_devices_on_one_node_are_found_or_given_up_on(cluster, requests, runs):
    unlimited = tuple(DeviceOffer(f"n0/nic-{number}") for number in range(32))
    cluster.set_node(replace(offering("n0", "A"), offers={"nic": unlimited}))

    job = claim(cluster, *["32 nic"] * requests)

    assert job.running if runs else "devices gave up" in job.reason.describe(0)


def test_distinct_values_are_counted_and_not_searched_for(cluster):
    fleet(cluster, "A" * 8, cut=range(8))

    for requests in (["9 1g"], ["4 1g", "5 2g"]):
        job = claim(cluster, *requests, distinct="card")
        assert "too few of its devices have a different card" in job.reason.describe(0)


def test_claims_with_more_mixes_of_sizes_than_are_tried_say_so(cluster):
    fleet(cluster, "A", cut=(0,))

    assert "only 64 mixes of sizes" in claim(cluster, *["1 slice"] * 7).reason.describe(0)


def test_only_the_holder_of_a_suitable_device_is_preempted(cluster):
    fleet(cluster, "AAAA", nics=2)
    with_nic = [claim(cluster, "1 gpu", "1 nic", same="root", tier="experiment") for _ in range(2)]
    others = [claim(cluster, "1 gpu", tier="experiment") for _ in range(2)]

    job = claim(cluster, "1 gpu", "1 nic", same="root", tier="critical")
    assert job.waiting
    cluster.advance("1m")

    assert job.running
    assert cluster.evictions == [with_nic[1]]
    assert all(other.running for other in others)


def test_a_gang_gets_all_of_its_claims_or_none(cluster):
    fleet(cluster, "AA", "AA", nics=1)
    holder = claim(cluster, "1 nic")
    gang = claim(cluster, "2 gpu", "1 nic", tasks=2)
    assert (gang.waiting, gang.claimed) == (True, [])

    cluster.finish(holder)

    assert gang.nodes == ["n0", "n1"]


def test_a_claiming_job_is_moved_out_of_the_way_of_one_that_needs_its_node(cluster):
    cluster.set_node(offering("n0", "AA", nics=1))
    small = claim(cluster, "1 gpu")
    cluster.set_node(offering("n1", "AA"))
    cluster.advance("1h")
    cluster.restart()

    large = claim(cluster, "2 gpu", "1 nic")
    cluster.advance("1h")

    assert small.cause is PreemptionReason.CONSOLIDATION
    assert (small.nodes, large.nodes) == (["n1"], ["n0"])


def test_an_adopted_job_is_on_the_cards_that_its_driver_names(cluster):
    fleet(cluster, "AABB")
    other = cluster.make("b", gpus=0)
    claimed = (ClaimedDevice("theirs", "n0/gpu-2", "n0/gpu-2", WHOLE),)
    binding = Binding("n0", (), other.job.request.tasks[0], claimed)
    cluster.send(events.Adopted(other.job, (binding,), cluster.now, external=True))

    assert other.view.gpus == WHOLE
    assert claim(cluster, "1 B").claimed == ["gpu-3"]


def test_jobs_that_share_a_victims_gpus_stop_and_are_spared_with_it(cluster):
    fleet(cluster, "A")
    holder = claim(cluster, "1 gpu", tier="experiment", checkpoint="never")
    sharer = cluster.run(gpus=0, tier="experiment", checkpoint="never", stops_with=(holder.id,))
    neighbour = cluster.run(gpus=0, tier="experiment")

    urgent = claim(cluster, "1 gpu", tier="critical")
    cluster.advance(1)

    assert holder.preempted_for == sharer.preempted_for == urgent
    assert (holder.running, sharer.running, neighbour.running) == (False, False, True)
    cluster.send(events.JobRemoved(urgent.id))
    assert (holder.running, sharer.running) == (True, True)


def test_what_its_sharers_would_lose_makes_a_holder_the_dearer_victim(cluster):
    fleet(cluster, "AA")
    alone = claim(cluster, "1 gpu", tier="experiment", checkpoint="never")
    cluster.advance("10m")
    holder = claim(cluster, "1 gpu", tier="experiment", checkpoint="never")
    cluster.submit(gpus=0, tier="experiment", checkpoint="never", stops_with=(holder.id,))
    cluster.advance("1h")

    claim(cluster, "1 gpu", tier="critical")

    assert cluster.evictions == [alone]


def test_a_card_keeps_its_holder_when_another_leaves_the_list(cluster):
    fleet(cluster, "ABB")
    claim(cluster, "1 B")

    cluster.set_node(without_card(cluster.nodes["n0"], "n0/gpu-0"))

    assert claim(cluster, "1 gpu").claimed == ["gpu-2"]
    assert sum(device.slice.size for device in cluster.engine.nodes()[0].devices) == 2 * WHOLE


def test_a_held_card_that_vanishes_has_failed_and_is_still_held_when_it_returns(cluster):
    fleet(cluster, "AA")
    whole = cluster.nodes["n0"]
    claim(cluster, "1 gpu")
    cluster.set_node(without_card(whole, "n0/gpu-0"))
    assert cluster.engine.nodes()[0].devices[0].state is DeviceState.FAILED

    cluster.set_node(whole)

    assert [claim(cluster, "1 gpu").claimed for _ in range(2)] == [["gpu-1"], []]


def test_a_nomination_is_given_up_when_its_device_is_no_longer_offered(cluster):
    fleet(cluster, "A")
    victim = claim(cluster, "1 gpu", tier="experiment")
    job = claim(cluster, "1 A", tier="critical")
    node = cluster.nodes["n0"]

    cluster.set_node(replace(node, offers={"gpu": node.offers["gpu"]}))
    cluster.advance("5m")

    assert job.waiting
    assert victim.running


def could_be_met(node, claims, held):
    """Try every choice and every set of devices."""
    by_request = [
        [
            (choice.name, some)
            for choice in choices
            for offers in [node.offers.get(choice.key, ())]
            for some in itertools.combinations(offers, choice.count or len(offers))
        ]
        for choices in claims.requests
    ]
    return any(
        meets(node, claims, dict(way)) and has_room(node, [*held, *(o for _, s in way for o in s)])
        for way in itertools.product(*by_request)
    )


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 400))]
)
def test_a_claim_starts_whenever_an_exhaustive_search_finds_it_devices(seed):
    chance = random.Random(seed)
    cluster = Cluster().policy(preemption={"enabled": False})
    node = random_node("n0", chance)
    cluster.set_node(node)
    running = []
    for _ in range(25):
        claims = random_claims(chance)
        held = [each for job in running for each in job.placement[0].claimed]

        job = cluster.submit(gpus=0, claims=claims)

        assert job.running == could_be_met(node, claims, held), claims
        if job.running:
            running.append(job)
        else:
            cluster.cancel(job)
        if running and chance.random() < 0.4:
            cluster.finish(running.pop(chance.randrange(len(running))))
