"""Limits on a team's CPUs and on each user hold for pods, and so do imported quotas."""

from giveway import whatif
from tests.audit.dumps import as_yaml
from tests.drivers.kubernetes.harness.manifests import job
from tests.support import eventually
from tests.whatif.quotas.manifests import KUEUE, cluster_queue, priority_class, thing


def test_pods_keep_to_limits_on_cpus_and_on_users(cluster):
    cluster.add_nodes(1).set_policy({"a": {"cpu_limit": 4}}, user_defaults={"job_limit": 1}).serve()

    def submit(name, user, cpus):
        return cluster.submit(name, labels={"giveway.dev/user": user}, asks={"cpu": str(cpus)})

    cluster.submit("unstated").waits("InvalidRequest", "does not state its CPUs")
    first = submit("first", "ana", 2).runs()
    second = submit("second", "ana", 1).waits("HeldByPolicy", "user ana uses 1 of their limit")
    submit("large", "ben", 4).waits("HeldByPolicy", "uses 2 of its limit of 4 CPUs").delete().goes()

    first.delete()
    second.runs()


def test_kueues_queues_classes_and_slices_hold_as_imported(cluster, tmp_path):
    small, large = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-2g.10gb"
    namespace = cluster.namespace()
    objects = as_yaml(
        cluster_queue("ads", {"nvidia.com/gpu": 4}),
        cluster_queue("lab", {small: 2, large: 2, "cpu": 8}),
        thing(KUEUE, "LocalQueue", "main", namespace, clusterQueue="ads"),
        thing(KUEUE, "LocalQueue", "ads", namespace, clusterQueue="lab"),
        thing(KUEUE, "LocalQueue", "default", namespace, clusterQueue="lab"),
        priority_class("high", 100),
    )
    (tmp_path / "kueue.yaml").write_text(objects)
    cluster.policy_file.write_text(whatif.policy_from(tmp_path / "kueue.yaml"))
    cluster.add_nodes(1).add_nodes(1, 0, has={small: "7", large: "3"}).serve()

    def team_and_tier(pod):
        job = eventually(lambda: cluster.job(pod.id))
        return job["team"], job["tier"]

    body = job("train")
    body["metadata"]["labels"] = {
        "kueue.x-k8s.io/queue-name": "main",
        "kueue.x-k8s.io/priority-class": "high",
    }
    cluster.create("jobs", body)
    assert team_and_tier(cluster.pods(1)[0].runs()) == ("ads", "high")

    by_queue = {"kueue.x-k8s.io/queue-name": "ads"}
    first = cluster.submit("first", 0, asks={small: "1"}, labels=by_queue).runs()
    assert team_and_tier(first) == ("lab", "standard")
    cluster.submit(
        "outside",
        0,
        asks={small: "1"},
        schedulerName="other",
        nodeName="n1",
        labels={"giveway.dev/team": "lab"},
    ).runs()
    third = cluster.submit("third", 0, asks={small: "1"})
    third.waits("HeldByPolicy", "lab uses 2 of its limit of 2 MIG 1g.5gb slices")
    cluster.submit("large", 0, asks={large: "1"}).runs()
    eventually(lambda: cluster.team("lab").get("mig_slices") == {"1g.5gb": 2, "2g.10gb": 1})
    assert cluster.team("lab")["mig_limit"] == {"1g.5gb": 2, "2g.10gb": 2}
    assert "1 of its 2 MIG 2g.10gb slices" in cluster.giveway("status")
    first.delete()
    third.runs()

    unknown = {"kueue.x-k8s.io/queue-name": "gone", "kueue.x-k8s.io/priority-class": "none"}
    stray = cluster.submit("stray", labels=unknown)
    stray.is_told("Advice", "no team lists")
    stray.is_told("Advice", "no tier has 'none'")
    cluster.submit("climber", 1, "critical").waits("InvalidRequest", "may not use tier")
