"""These tests give several ranks another size, a slow save, and a disk that fails them."""

import shlex
import shutil
import subprocess

import pytest

from tests.checkpoint.runs import HERE, holds_at, need, outside_giveway, python, story
from tests.support import lacking

pytestmark = pytest.mark.long


@pytest.mark.slow
def test_an_elastic_job_saves_slowly_on_two_ranks_and_resumes_on_one_and_on_two(machine):
    need("torch")
    *steps, expected = story(outside_giveway(machine.folder / "alone", HERE / "sharded.py").stdout)
    words = [*python(ranks=1), HERE / "paced.py", "3,9", HERE / "sharded.py"]
    script = "exec " + shlex.join(map(str, words)).replace("node=1", "node=$GIVEWAY_GPUS")
    job = machine.serve(gpus=2).submit(
        script,
        "--gpus 1-2 --checkpoint on-notice",
        environment={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"},
    )

    holds_at(job, 3)
    machine.hold()
    holds_at(job, 9)
    machine.release()

    assert job.exit_code() == 0, job.output()
    *taken, outputs = (line.split() for line in story(job.standard_output()))
    assert [int(step) for _, step, _, _ in taken] == list(range(1, len(steps) + 1))
    assert [taken[step][3] for step in (0, 6, 12)] == ["2", "1", "2"]
    assert job["save_seconds"] > 3
    # Each step has the same samples at either size, so only the rounding differs.
    assert list(map(float, outputs[1:])) == pytest.approx(list(map(float, expected.split()[1:])))


@pytest.mark.slow
def test_a_full_disk_stops_no_rank_and_a_folder_that_is_not_shared_is_named(tmp_path):
    need("torch")
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        lacking("the right to make namespaces")
    words = shlex.join(map(str, [*python(ranks=2), HERE / "faults.py", tmp_path]))
    script = f"mount -t tmpfs -o size=1m tmpfs {shlex.quote(str(tmp_path))} && exec {words}"

    done = subprocess.run([*unshare, "sh", "-c", script], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert story(done.stdout) == ["finished 1 save-000001-step-1 save-000002-step-4"]
    warnings = [line for line in done.stderr.splitlines() if "was not saved" in line]
    assert [line.split()[2] for line in warnings] == ["2", "3"]
    assert all("No space left on device" in line for line in warnings)
    assert done.stdout.count("Give them one shared folder") == 4


@pytest.mark.slow
def test_ranks_on_two_nodes_use_the_network_of_nccl_or_name_what_to_set(tmp_path):
    need("torch")
    unshare = ["unshare", "--map-root-user", "--net", "--uts"]
    if not shutil.which("ip"):
        lacking("iproute2")
    if subprocess.run([*unshare, "ip", "link", "add", "type", "veth"]).returncode:
        lacking("the right to make networks")

    done = subprocess.run(
        [*unshare, *python(), HERE / "two_nodes.py", tmp_path], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo]")]
    assert lines[:4] == ["[0, 1]"] * 4
    assert "cannot reach each other over lo. Set GLOO_SOCKET_IFNAME" in lines[4]


@pytest.mark.slow
def test_the_older_fsdp_resumes_exactly(tmp_path):
    need("torch")

    assert "resuming after step 2" in outside_giveway(tmp_path, HERE / "flat.py", ranks=2).stderr
