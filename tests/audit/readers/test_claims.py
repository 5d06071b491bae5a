"""An audit counts the GPUs of ResourceSlices and claims, and measures them by their UUIDs."""

from tests.audit.claims import (
    V1,
    card_series,
    claim,
    dra_node,
    holder,
    naming,
    slice_series,
)
from tests.audit.dumps import found_in
from tests.drivers.kubernetes.harness import devices

A_QUARTER = {"shareID": "x", "consumedCapacity": {"memory": "20Gi"}}


def cards(node, count):
    return [devices.gpu(node, index) for index in range(count)]


def doubts_in(report):
    return " ".join(doubt["text"] for doubt in report["doubts"])


def test_each_claim_counts_once_and_is_idle_only_if_its_own_card_is(dump):
    dra_node(dump, "n", [*cards("n", 7), *(devices.shareable_gpu("n", i) for i in (7, 8))])
    holder(dump, "idle", "n", "gpu-0", "gpu-1")
    holder(dump, "misnamed", "n", "gpu-2")
    holder(dump, "partly-measured", "n", "gpu-3", "gpu-4")
    holder(dump, "admin", "n", "gpu-0", "gpu-2", result={"adminAccess": True})
    dump.pod("lesser", 0, "n", **naming("shared"), tier="experiment", age=300)
    dump.pod("greater", 0, "n", **naming("shared"), tier="critical")
    claim(dump, "shared", "n", "gpu-5", pods=["lesser", "greater"])
    claim(dump, "forgotten", "n", "gpu-6")
    holder(dump, "on-a-busy-card", "n", "gpu-7", result=A_QUARTER)
    holder(dump, "on-an-idle-card", "n", "gpu-8", result=A_QUARTER)
    # The exporter names pods that have admin access, and may name the wrong pod or none.
    dump.values = {card_series("n", index): 0 for index in (1, 3, 5, 8)}
    dump.values |= {card_series("n", 0, pod): 0 for pod in ("a/misnamed", "a/admin")}
    dump.values |= {card_series("n", 2, "a/idle"): 90, card_series("n", 7): 90}

    report = dump.audit()

    assert (report["fleet"]["gpus"], report["held"]["gpus"]) == (9, 7.5)
    assert found_in(report) == {
        "a/idle": ("idle", 2),
        "a/greater": ("idle", 1),
        "a/claim/forgotten": ("idle", 1),
        "a/on-an-idle-card": ("idle", 0.25),
    }
    assert "Delete the claim" in str(report["findings"])


def test_a_slice_is_idle_only_if_all_of_its_size_on_its_card_are(dump):
    counters, cut_on_demand = devices.partitionable_gpu("n", 0)
    fixed = [devices.mig_slice("n", card, "3g.40gb", start) for card in (1, 2) for start in (0, 4)]
    dra_node(dump, "n", cut_on_demand + fixed, sharedCounters=[counters])
    holder(dump, "alone", "n", "gpu-0-mig-3g40gb-9-4")
    holder(dump, "beside-work", "n", "gpu-0-mig-1g10gb-19-0")
    holder(dump, "works", "n", "gpu-0-mig-1g10gb-19-1")
    holder(dump, "one-unseen", "n", "gpu-1-mig-3g40gb-9-0")
    holder(dump, "both-idle", "n", "gpu-2-mig-3g40gb-9-0")
    seen = [(0, 1, "3g.40gb", 0), (0, 7, "1g.10gb", 0), (0, 8, "1g.10gb", 0.9)]
    seen += [(1, 1, "3g.40gb", 0), (2, 1, "3g.40gb", 0), (2, 2, "3g.40gb", 0)]
    dump.values = {slice_series("n", *where): value for *where, value in seen}

    report = dump.audit()

    assert report["fleet"]["gpus"] == 2.712  # A card, and four slices of 3/7.
    assert found_in(report) == {"a/alone": ("idle", 0.428), "a/both-idle": ("idle", 0.428)}


def test_a_waiting_claim_is_tried_on_a_drivers_cards_alone(dump):
    dump.node("plugin", 8)
    for name in ("n0", "n1"):
        dra_node(dump, name, cards(name, 4))
        holder(dump, f"on-{name}", name, "gpu-0", "gpu-1")
    dump.pod("four", 0, **naming("four"), age=2).pod("choosy", 0, **naming("choosy"))
    claim(dump, "four", requests=[4])
    claim(dump, "choosy", requests=[devices.request(where="true")])
    dump.pod("nic", 0, **naming("nic"))
    claim(dump, "nic", requests=[devices.request(of="dra.net")])

    report = dump.audit()

    assert (found_in(report), report["waiting_jobs"]) == ({"a/four": ("fragmented", 4)}, 2)
    assert "For 1 waiting job, such as a/choosy" in doubts_in(report)


def test_gpus_that_a_claim_gives_to_a_containers_request_count_once(dump):
    dra_node(dump, "n", cards("n", 2))
    dump.add("DeviceClass", devices.nvidia_classes()[0], V1)
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "made"}}
    dump.pod("plain", 2, "n", status=status, tier="experiment").pod("urgent", 1, tier="critical")
    claim(dump, "made", "n", "gpu-0", "gpu-1", pods=["plain"])

    report = dump.audit()

    assert (report["held"]["gpus"], found_in(report)) == (2, {"a/urgent": ("inverted", 1)})


def test_claims_without_their_slices_are_doubted(dump):
    dump.node("plugin").node("n", 0, {})
    holder(dump, "unseen", "n", "gpu-0")

    assert "add resourceslices" in doubts_in(dump.audit())
