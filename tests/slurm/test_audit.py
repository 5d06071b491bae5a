"""An audit and a report read a real Slurm, with a real Prometheus, and name what is in the way."""

import pytest

from giveway._sources.slurm.allocations import SACCT_COMMAND
from tests.audit.test_slurm import doubts_of, found_in, json_of, past_of
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.slurm.cluster import SlurmCluster
from tests.support import assert_refused, eventually, giveway

pytestmark = [pytest.mark.slow, pytest.mark.long]


def as_nobody(slurm):
    return {"env": slurm.environment | {"HOME": str(slurm.folder)}, "user": "nobody"}


def test_idle_jobs_and_lost_work(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("idle: {after: 6s}\n")
    with (
        SlurmCluster() as slurm,
        Exporter() as exporter,
        Prometheus(tmp_path / "prometheus", scrapes=[exporter.address]) as prometheus,
    ):
        busy, idle, requeued = (slurm.submit("--gpus=1", "-w", n) for n in ("n1", "n1", "n2"))
        for job in (busy, idle, requeued):
            slurm.wait_for(job, "RUNNING")
        [busy_index] = slurm.cluster.gpu_indexes([busy])[busy]["n1"]
        exporter.values = {series(UTIL, "n1", gpu): 90 * (gpu == busy_index) for gpu in (0, 1)}
        exporter.values[series(UTIL, "n2", 0, hpc_job=requeued)] = 90

        def audited(*words):
            words = (*words, *prometheus.flags, f"--policy={policy}", "--window=1m")
            return json_of("audit", *words, env=slurm.environment)

        eventually(lambda: found_in(audited("--slurm")) == {idle: ("idle", 1)})
        slurm.run("scontrol", "requeue", requeued)
        [run] = eventually(lambda: [run for run in slurm.cluster.runs(0) if run.end])
        lost = (1, round(run.elapsed / 3600, 6))
        assert past_of(audited("--slurm"))["preempted"] == lost

        saved = {"jobs": ["sh", "-c", SACCT_COMMAND], "nodes": ["scontrol", "show", "nodes"]}
        for name, words in saved.items():
            (tmp_path / name).write_text(slurm.run(*words))
        assert past_of(audited(*(tmp_path / name for name in saved)))["preempted"] == lost

        slurm.stop("slurmdbd")
        without_history = audited("--slurm")
        assert (without_history["past"], without_history["held"]["gpus"]) == (None, 2)
        assert "Check that slurmdbd runs" in doubts_of(without_history)

        with (slurm.folder / "cluster/slurmdbd.conf").open("a") as settings:
            settings.write("PrivateData=jobs\n")
        slurm.start("slurmdbd")
        for command in ("audit", "report"):
            report = json_of(command, "--slurm", **as_nobody(slurm))
            assert "PrivateData=jobs in slurmdbd.conf" in doubts_of(report)


def test_private_data_and_no_accounting():
    with SlurmCluster(accounting=False, settings={"PrivateData": "jobs"}) as slurm:
        slurm.wait_for(slurm.submit("--gpus=2"), "RUNNING")

        report = json_of("audit", "--slurm", **as_nobody(slurm))

        for phrase in ("PrivateData=jobs", "2 more GPUs in use", "needs slurmdbd"):
            assert phrase in doubts_of(report)
        assert_refused(giveway("report", "--slurm", env=slurm.environment), "needs slurmdbd")
        slurm.configure({"PrivateData": "nodes,partitions"})
        assert_refused(giveway("audit", "--slurm", **as_nobody(slurm)), "PrivateData", exit_code=77)
