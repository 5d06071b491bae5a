"""Jobs get shares, time-slices and MIG slices as they ask."""

import pytest

from giveway._model import reasons
from giveway._model.resources import Device
from tests.engine.devices import GIB, SHARED, isolated, memory, mig_slices, profile, replicas


def test_gpu_memory_never_passes_the_card(cluster):
    cluster.add_nodes(1, gpus=1, gpu_memory=46_068)

    jobs = [cluster.submit("a", device_request=memory(2000)) for _ in range(24)]

    assert 22 <= sum(job.running for job in jobs) <= 23


def test_memory_comes_to_another_share_on_each_model(cluster):
    cluster.add_nodes(1, [Device("small", memory=16 * GIB), Device("large", memory=80 * GIB)])

    jobs = [cluster.submit("a", device_request=memory(8 * GIB)) for _ in range(13)]

    assert [job.view.gpus for job in jobs if job.running] == [100] * 10 + [500] * 2


def test_a_job_that_wants_most_of_a_card_is_not_starved_by_small_shares(cluster):
    cluster.add_nodes(1, gpus=1, gpu_memory=80 * GIB)
    cluster.run("a", share=0.25, duration="25m")
    big = cluster.submit("a", device_request=memory(70 * GIB))

    for _ in range(45):
        cluster.submit("a", share=0.25, duration="25m")
        cluster.advance("10m")

    assert big.running


@pytest.mark.parametrize("cards", [replicas(2, 4), mig_slices("7g.80gb", "3g.40gb")])
@pytest.mark.parametrize("share", [1, 0.1])
def test_no_job_lands_on_a_slice_unless_it_asks(cluster, cards, share):
    cluster.add_nodes(1, cards).add_nodes(1, gpus=1)
    cluster.run("a", 1)

    assert cluster.submit("a", 1, share=share).reason == reasons.InsufficientGpus(
        1000 * share, 0, "borrowing"
    )


def test_a_replica_is_charged_as_its_share(cluster):
    cluster.add_nodes(1, replicas(2, 4)).team("a", limit={"T4": 1})

    jobs = [cluster.submit("a", device_request=SHARED) for _ in range(5)]

    assert cluster.engine.capacity["T4"] == 2000
    assert jobs[4].reason == reasons.AtLimit("a", 1000, 1000, "T4")


def test_isolation_gets_the_smallest_free_slice_that_fits(cluster):
    cluster.add_nodes(
        1, [*mig_slices("3g.40gb", "1g.10gb", "2g.20gb"), Device("H100", memory=80 * GIB)]
    )

    jobs = [cluster.submit("a", device_request=isolated(10 * GIB)) for _ in range(3)]

    assert [job.devices for job in jobs] == [[2], [0], []], "1g.10gb has less than 10 GiB"
    assert [job.view.gpus for job in jobs[:2]] == [285, 428]
    assert jobs[2].reason == reasons.NoSliceFree("a MIG slice with 10 GiB of GPU memory")
    assert cluster.submit("a", device_request=isolated(50 * GIB)).devices == [3]


def test_isolation_never_gets_a_time_slice(cluster):
    cluster.add_nodes(1, replicas(1, 2))

    assert isinstance(
        cluster.submit("a", device_request=isolated(GIB)).reason, reasons.NoSuchDevice
    )


def test_a_slice_is_taken_back_like_any_card(cluster):
    cluster.add_nodes(1, mig_slices("1g.10gb", "3g.40gb"))
    small = cluster.run("b", device_request=profile("1g.10gb"), tier="experiment")
    large = cluster.run("b", device_request=profile("3g.40gb"), tier="experiment")

    urgent = cluster.submit("a", device_request=isolated(30 * GIB), tier="critical")
    cluster.settle()

    assert (small.running, large.preempted_for, urgent.devices) == (True, urgent, [1])


def test_slices_count_against_the_protected_cap_as_their_share(cluster):
    cluster.add_nodes(1, mig_slices(*["1g.10gb"] * 7)).team("a", protected=0.3)

    jobs = [cluster.submit("a", device_request=isolated(), tier="critical") for _ in range(3)]

    assert [job.quota_class for job in jobs] == ["protected", "protected", "borrowing"]


@pytest.mark.parametrize(
    ("traits", "said"),
    [
        ({"device_request": profile("2g.20gb")}, "needs a MIG slice 2g.20gb, and there is none"),
        (
            {"device_request": memory(90 * GIB)},
            "needs a shared card with 90 GiB of GPU memory, and there",
        ),
        ({"models": ["B200"]}, "needs a whole card of model B200, and there is none"),
    ],
)
def test_an_impossible_request_is_told_what_there_is(cluster, traits, said):
    cluster.add_nodes(1, [*mig_slices("1g.10gb"), Device("H100", memory=80 * GIB)])

    text = cluster.engine.why_never(cluster.make("a", **traits).job).describe(0)

    assert text.startswith(said)
    assert "(there are: H100, MIG 1g.10gb, 9.5 GiB; H100, 80 GiB)" in text
