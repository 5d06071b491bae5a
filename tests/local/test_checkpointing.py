"""A script that uses `giveway.checkpoint`, under a real server."""

import sys

from tests.support import ROOT, eventually

STEPS = 1000


def test_a_loop_that_is_preempted_three_times_repeats_no_step(machine):
    machine.serve(gpus=1)
    command = f"exec {sys.executable} {ROOT}/examples/train_loop.py {STEPS}"
    job = machine.submit(command, "--checkpoint on-notice")

    seen = 0
    for _ in range(3):
        eventually(lambda seen=seen: job.output().count("step") > seen + 1)
        machine.hold("--tier critical").prints("holding")
        seen = job.output().count("step")
        machine.giveway("cancel", machine.status()["jobs"][-1]["id"])

    assert (job.exit_code(), job["preemptions"]) == (0, 3)
    steps = [f"step {step}" for step in range(1, STEPS + 1)]
    assert job.output().splitlines() == [*steps, f"total {STEPS * (STEPS + 1) // 2}"]
