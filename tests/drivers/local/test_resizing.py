"""Elastic jobs and moves, which are restarts; and what `why` and `--dry-run` foresee."""

import pytest

from tests.drivers.local.harness import QUICK

SAVER = 'trap "exit 0" TERM; echo "$GIVEWAY_GPUS on $CUDA_VISIBLE_DEVICES."; sleep 1000 & wait'
ON_NOTICE = "--checkpoint on-notice"


def test_an_elastic_job_shrinks_and_grows_again_across_a_restart(machine):
    machine.serve(gpus=4)
    job = machine.submit(SAVER, f"--gpus 1-4 {ON_NOTICE}").prints("4 on 0,1,2,3.")
    machine.kill_server()
    machine.start_again()

    machine.hold("--gpus 2 --tier experiment").prints("holding")
    job.prints("2 on 0,1.")
    machine.release()

    job.reaches("running", attempt=3)
    assert (job["gpus"], job["preemptions"], job["elastic"]) == (4, 0, [1, 4])


def test_a_share_is_moved_to_free_a_card(machine):
    machine.serve(gpus=2)
    first = machine.submit(SAVER, f"--gpus 0.5 {ON_NOTICE}").prints("1 on 0.")
    gap = machine.hold("--gpus 0.5")
    machine.hold("--gpus 0.5")
    machine.giveway("cancel", gap.id)

    assert machine.submit("true").exit_code() == 0
    first.prints("1 on 1.")


def test_why_gives_the_place_in_line_and_a_start_or_says_that_it_cannot(machine):
    machine.serve(gpus=1, policy="preemption: {grace: 0}")
    running = machine.hold("--time-limit 2h")
    first = machine.submit("true")
    second = machine.submit("true")

    assert first["outlook"]["start_at"] == running["started_at"] + 7200
    assert "It is 1st of 2 in line. Estimated start: in about" in machine.giveway("why", "2").stdout
    said = machine.giveway("why", second.id).stdout
    assert "It is 2nd of 2 in line. There is no estimate of its start" in said


def test_a_dry_run_says_who_would_give_way_and_submits_nothing(machine):
    machine.serve(gpus=3, policy=QUICK)
    low = machine.hold("--gpus 2 --tier experiment --name sweep")

    def dry_run(*options):
        return machine.giveway("run", "--dry-run", *options, "true").stdout

    assert dry_run().startswith("It would start at once on virtual GPU 2, on borrowed capacity.")
    assert "GPU 2 (a share of 0.25, 20 GiB)" in dry_run("--gpu-memory=20G")
    assert "no estimate" in dry_run("--gpus=2", "--tier=experiment")
    urgent = dry_run("--gpus=2", "--tier=critical")
    assert "Estimated start: in about 5m" in urgent
    assert "Job 1 (sweep, " in urgent
    assert "experiment) would give way." in urgent
    assert (low["state"], len(machine.status()["jobs"])) == ("running", 1)


def test_a_restart_of_the_server_gives_a_resized_job_no_more_time(machine):
    machine.serve(gpus=2, policy="preemption: {grace: 1}")
    job = machine.submit(SAVER, f"--gpus 1-2 --time-limit 1h {ON_NOTICE}").prints("2 on")
    machine.hold("--tier critical").prints("holding")
    first, second = job.reaches("running", attempt=2)["runs"]

    machine.kill_server()
    machine.start_again()

    ends = second["started_at"] + 3600 - (first["ended_at"] - first["started_at"])
    assert machine.submit("true")["outlook"]["start_at"] == pytest.approx(ends + 1, abs=0.001)


def test_a_start_far_down_the_queue_is_called_rough(machine):
    machine.server_patch = (
        "from giveway._service.start_estimates import estimator; estimator.JOBS_FORECAST = 1"
    )
    machine.serve(gpus=1, policy="preemption: {grace: 0}")
    *_, last = (machine.hold("--time-limit 2h") for _ in range(3))

    said = machine.giveway("why", last.id).stdout
    assert "It is 2nd of 2 in line. Estimated start: very roughly in " in said
    said = machine.giveway("run", "--dry-run", "true").stdout
    assert "It would be 3rd of 3 in line. Estimated start: very roughly in " in said
