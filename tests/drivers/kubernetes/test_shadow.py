"""Shadow mode logs what it would do, beside the real kube-scheduler."""

OTHER = {"schedulerName": "default-scheduler"}


def test_shadow_mode_reports_with_read_rights_alone(own_cluster):
    cluster = own_cluster.add_nodes(2).set_policy({"c": {"limit": 1}})
    cluster.plane.install_chart(shadow=True)
    cluster.plane.start_kube_scheduler()
    sweep = cluster.submit("sweep", 8, "experiment", **OTHER).runs()
    shadow = cluster.serve("--shadow")

    greedy = cluster.submit("greedy", 8, team="c", **OTHER).runs()
    shadow.says(
        f"default-scheduler bound {greedy.id}, which Giveway would have kept waiting: needs 8"
    )
    urgent = cluster.submit("urgent", 8, "critical", team="b", **OTHER)
    shadow.says(f"would stop {sweep.id}: giving way to job {urgent.id}")

    greedy.delete()
    urgent.runs()
    shadow.stop()
    assert sweep.is_untouched
    assert "giveway.dev/record" not in sweep.annotations
    assert "stopped 1. It would have kept 1 pod waiting" in shadow.log
