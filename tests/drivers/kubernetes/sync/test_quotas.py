"""Limits on a team's CPUs and on each user hold for pods."""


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
