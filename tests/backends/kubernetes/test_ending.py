"""A job of `run` ends, and counts its attempts, as it would on one machine."""

import pytest

from tests.backends.kubernetes.test_acting import Tenant, ana  # noqa: F401
from tests.drivers.kubernetes.harness.runtime import Runtime
from tests.drivers.kubernetes.metering.test_idle import (  # noqa: F401
    RECLAIM,
    exporter,
    prometheus,
    show,
)
from tests.support import assert_refused

# ruff: noqa: F811
ENDS_IF_REPEATED = ["--", "sh", "-c", "test $GIVEWAY_ATTEMPT = 2 || exec sleep 600"]


@pytest.mark.long
def test_a_job_that_is_not_to_be_requeued_ends_at_its_preemption_until_it_is_rerun(ana):
    name = ana.run("--no-requeue", "--gpus=4", "--tier=experiment", "--grace=0", *ENDS_IF_REPEATED)
    ana.live_pods(name)[0].runs()
    assert_refused(ana.tries("requeue", name), "would not run again")

    urgent = ana.cluster.submit("urgent", 4, "critical", team="b").runs()

    assert "giving way to job" in ana.does("wait", name, exit_code=75).stderr
    assert (ana.why(name)["state"], ana.why(name)["attempts"]) == ("preempted", 1)
    urgent.delete()
    ana.does("rerun", name)
    ana.does("wait", name)


@pytest.mark.slow
def test_a_reclaimed_job_ends_with_what_waits_for_it_and_can_be_resumed(
    cluster, exporter, prometheus
):
    cluster.add_nodes(1).set_policy(**RECLAIM).serve(*prometheus.flags)
    with Runtime(cluster):
        ana = Tenant(cluster)
        name = ana.run(*ENDS_IF_REPEATED)
        dependent = ana.run("--after", name, "--", "true")

        show(exporter, card=(ana.live_pods(name)[0], 0))

        assert "reclaimed" in ana.does("wait", name, exit_code=75).stderr
        assert ana.why(name)["state"] == "reclaimed"
        ana.does("wait", dependent, exit_code=130)
        exporter.values.clear()
        ana.does("resume", name)
        ana.does("wait", name, dependent)
        ana.clear_away()


@pytest.mark.slow
@pytest.mark.parametrize("pods", [1, 2])
def test_attempts_are_counted_through_a_retry_a_resume_and_a_rerun(ana, pods):
    script = "echo attempt $GIVEWAY_ATTEMPT; sleep 1; test $GIVEWAY_ATTEMPT -ge 3"
    name = ana.run("--retries=1", f"--gpus={pods}", f"--nodes={pods}", "--", "sh", "-c", script)
    ana.does("wait", name, exit_code=1)

    for command in ("resume", "rerun"):
        ana.does(command, name)
        ana.does("wait", name)

    printed = {line[-1] for line in ana.does("logs", name).stdout.splitlines()}
    assert printed == {"1", "2", "3", "4"}
    assert [run["attempt"] for run in ana.why(name)["runs"]] == [1, 2, 3, 4]
