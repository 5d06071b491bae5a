"""Slurm's answers are put in Giveway's words, and what it cannot do is refused by name."""

import time
from types import SimpleNamespace

import pytest

from giveway._backends.job_spec import JobSpec
from giveway._backends.slurm import finding
from giveway._backends.slurm.changes import Change
from giveway._backends.slurm.finding import BLANK_JOB, Finder
from giveway._backends.slurm.ids import Target, parse_id
from giveway._backends.slurm.reports import status_of
from giveway._backends.slurm.resources import size_of
from giveway._backends.slurm.variables import for_submission
from giveway._protocol.errors import UserError
from giveway._slurm import reasons
from giveway._slurm.config import Config
from giveway._slurm.nodes import node_from
from tests.support import assert_refused, giveway

JOB = BLANK_JOB._replace(id="7", user="ann", account="vision", qos="standard", priority=1)


class StandInCluster:
    """This has the jobs and nodes that a test gives it, no accounts, and counts the questions."""

    def __init__(self, jobs=(), nodes=()):
        self.listed, self.asked = list(jobs), 0
        self.nodes = lambda: [
            node_from([name, "gpu", "idle", "0/8/0/8", "1", "0", gres, "", features, "", ""])
            for name, gres, features in nodes
        ]

    def jobs(self, ids=(), user=None, each_task=False):
        self.asked += 1
        return self.listed

    def config(self):
        return Config("ClusterName = nowhere\n")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--gpus 0.5", "a share in --gpus does not work on Slurm"),
        ("--gpus 2-4", "a range in --gpus"),
        ("--gpu-memory 10G", "--gpu-memory"),
        ("--deadline +2d", "--deadline"),
        ("--serving", "--serving"),
        ("--image x", "--image"),
        ("--manifest", "--manifest"),
        ("--partition long", "SBATCH_PARTITION"),
        ("-it --retries 1", "-it with --retries"),
        ("--retries 1 --no-requeue", "cannot go with --no-requeue"),
        ("--time-limit 1m --grace 2m", "--grace must be shorter"),
        ("--kubernetes", "cannot go together"),
        ("--gpus 0", "scontrol is not on PATH"),
    ],
)
def test_an_option_is_refused_by_name(options, phrase, tmp_path):
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    words = ["run", "--slurm", *options.split(), "--", "/bin/true"]

    assert_refused(giveway(*words, env=environment), phrase)


@pytest.mark.parametrize(
    ("text", "ours", "slurms"),
    [
        ("7", "7", "7"),
        ("7_3", "7.3", "7_3"),
        ("7_[3-5,9]", "7.3-5,9", "7_[3-5,9]"),
        ("7.0-8:2", "7.0-8:2", "7_[0,2,4,6,8]"),
    ],
)
def test_ids_are_read_in_either_form(text, ours, slurms):
    assert (parse_id(text).id, parse_id(text).slurm_id) == (ours, slurms)


@pytest.mark.parametrize("text", ["", "--me", "7 8", "7,8", "0", "7.", "7.5-3", "team/job", "7\n"])
def test_nothing_else_passes_for_an_id(text):
    with pytest.raises(UserError):
        parse_id(text)


@pytest.mark.parametrize(
    ("reason", "kind", "phrase"),
    [
        ("Priority", "behind", "higher priority"),
        ("QOSMaxGRESPerUser", "at-user-limit", "ann past the limit on GPUs in QOS standard"),
        ("AssocGrpGRES", "at-limit", "account vision past its limit on GPUs"),
        ("AssocGrpGRESMinutes", "at-limit", "the hours of GPUs"),
        ("AssocMaxJobsLimit", "at-user-limit", "running jobs"),
        ("MaxGRESPerAccount", "at-limit", "account vision, in QOS standard,"),
        ("QOSMaxWallDurationPerJobLimit", "larger-than-limit", "run time"),
        ("QOSMinGRES", "request-unstated", "minimum of GPUs"),
        ("ReqNodeNotAvail, UnavailableNodes:n1", "cards-closed", "UnavailableNodes:n1"),
        ("Nodes required for job are DOWN, DRAINED or reserved", "cards-closed", "drained"),
        ("NvidiaImexChannels", "held-back", "Slurm gives the reason NvidiaImexChannels"),
    ],
)
def test_a_reason_to_wait_is_put_in_words(reason, kind, phrase):
    said = reasons.reason_of(JOB._replace(state="PENDING", reason=reason))

    assert said["kind"] == kind
    assert phrase in said["text"]


@pytest.mark.parametrize(
    ("state", "code", "signal", "expected"),
    [
        ("COMPLETED", 0, 0, ("done", 0)),
        ("FAILED", 3, 0, ("failed", 3)),
        ("FAILED", 0, 9, ("failed", 137)),
        ("OUT_OF_MEMORY", 0, 125, ("failed", 137)),
        ("FAILED", 0, 53, ("failed", None)),
        ("NODE_FAIL", 0, 0, ("failed", None)),
        ("TIMEOUT", 0, 15, ("timed-out", None)),
        ("COMPLETING", 0, 0, ("running", None)),
    ],
)
def test_only_a_completed_job_has_the_code_0(state, code, signal, expected):
    job = JOB._replace(state=state, exit_code=code, signal=signal)

    assert (reasons.state_of(job), reasons.exit_code_of(job)) == expected


def test_a_job_that_slurm_refused_was_not_killed():
    job = JOB._replace(state="FAILED", signal=1, end=5)

    assert (reasons.exit_code_of(job), reasons.reason_of(job)["kind"]) == (None, "fits-no-node")
    assert reasons.exit_code_of(job._replace(nodelist="n1")) == 129


NODES = [
    ("a", "gpu:nvidia_a100:8", "ampere"),
    ("b", "gpu:nvidia_a100:8", "ampere"),
    ("c", "gpu:h100:4", "hopper"),
    ("d", "gpu:a10:4", "ampere"),
    ("e", "gpu:a100_1g.10gb:7", ""),
]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, "--nodes=1 --gres=gpu:1"),
        ({"gpus": 12}, "--nodes=2 --gres=gpu:6"),
        ({"gpus": 9}, "--nodes=3 --gres=gpu:3"),
        ({"gpu_models": ["A100"]}, "--nodes=1 --gres=gpu:nvidia_a100:1"),
        ({"mig": "1g.10gb"}, "--nodes=1 --gres=gpu:a100_1g.10gb:1"),
        ({"gpu_models": ["A10"]}, "--nodes=1 --gres=gpu:a10:1"),
        ({"gpu_models": ["A100", "H100"]}, "--nodes=1 --gres=gpu:1 --exclude=d,e"),
        ({"gpu_models": ["Hopper"]}, "--nodes=1 --gres=gpu:1 --constraint=hopper"),
    ],
)
def test_gpus_are_asked_for_by_the_clusters_own_names(fields, options):
    size = size_of(JobSpec(["true"], **fields), StandInCluster(nodes=NODES))

    assert size.options == options.split()


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"gpus": 64}, "64 GPUs, and this cluster has at most 8 for it"),
        ({"gpus": 3, "nodes": 3}, "3 nodes, and this cluster has at most 2 for it"),
        ({"gpus": 0, "nodes": 4}, "4 nodes, and this cluster has at most 3 for it"),
        ({"cpu": 8500}, "9 CPUs, and this cluster has at most 8 for it on a node"),
        ({"gpus": 0, "cpu": 9000}, "9 CPUs"),
    ],
)
def test_a_job_that_no_nodes_could_ever_run_is_refused(fields, phrase):
    nodes = [("a", "gpu:4", ""), ("b", "gpu:4", ""), ("c", "", "")]

    with pytest.raises(UserError, match=phrase):
        size_of(JobSpec(["true"], **fields), StandInCluster(nodes=nodes))


def test_a_job_that_submits_passes_on_nothing_of_its_own():
    kept = {"SLURM_CONF": "x", "SBATCH_PARTITION": "long", "GIVEWAY_BACKEND": "slurm", "A": "b"}
    own = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "GIVEWAY_JOB_ID", "GIVEWAY_TASK", "PET_NNODES"]

    assert for_submission(kept | dict.fromkeys(own, "1")) == kept


def test_an_hour_of_following_asks_slurm_rarely(monkeypatch):
    cluster = StandInCluster([JOB._replace(state="RUNNING")])
    finder, start = Finder(cluster), time.time()

    for tick in range(3600 * 2):
        monkeypatch.setattr(finding.time, "time", lambda tick=tick: start + tick / 2)
        finder.find(Target("7"))

    assert 120 <= cluster.asked < 150


def test_a_failed_task_counts_after_the_controller_has_forgotten_it():
    failed = JOB._replace(id="7_1", state="FAILED", exit_code=3, end=1)
    cluster = StandInCluster([failed, JOB._replace(id="7_[2-3%1]", state="PENDING")])
    finder = Finder(cluster)
    assert status_of(finder.find(Target("7")))["tasks"] == {"failed": 1, "waiting": 2}

    cluster.listed = [JOB._replace(id=f"7_{task}", state="COMPLETED", end=2) for task in (2, 3)]
    sweep = status_of(finder.find(Target("7"), afresh=True))

    assert (sweep["state"], sweep["exit_code"]) == ("failed", 3)


@pytest.mark.parametrize(("wanted", "other"), [("H200", "nvidia_gh200"), ("A10", "nvidia_a10g")])
def test_a_models_name_is_whole_words_of_a_type(wanted, other):
    nodes = [("a", f"gpu:{other}:4", ""), ("b", f"gpu:nvidia_{wanted.lower()}:4", "")]

    size = size_of(JobSpec(["true"], gpu_models=[wanted]), StandInCluster(nodes=nodes))

    assert size.options == ["--nodes=1", f"--gres=gpu:nvidia_{wanted.lower()}:1"]


@pytest.mark.parametrize(
    ("changes", "state", "enforced", "refusal"),
    [
        ({"time_limit": 7201}, "PENDING", "limits", "longer than tier standard allows, .* 2h"),
        ({"tier": "short"}, "PENDING", "limits", "1h is longer than tier short allows, .* 10m"),
        ({"time_limit": 7200}, "PENDING", "limits", None),
        ({"time_limit": 9000, "tier": "long"}, "PENDING", "limits", None),
        ({"time_limit": 9000}, "RUNNING", "limits", None),
        ({"time_limit": 9000}, "PENDING", "associations", None),
    ],
)
def test_no_update_takes_a_waiting_job_past_its_max_wall(changes, state, enforced, refusal):
    sent = []
    cluster = StandInCluster([JOB._replace(state=state, time_limit=3600)])
    cluster.commands = SimpleNamespace(run=lambda *words: sent.append(words))
    cluster.config = lambda: Config(
        f"AccountingStorageType = slurmdbd\nAccountingStorageEnforce = {enforced}\n"
    )
    max_walls = [["standard", "02:00:00"], ["short", "00:10:00"], ["long", ""]]
    cluster.accounting_rows = lambda *words: max_walls
    change = Change(Finder(cluster), print, parse_id("7"))

    if refusal:
        with pytest.raises(UserError, match=refusal):
            change.update(changes)
    else:
        change.update(changes)

    assert len(sent) == (0 if refusal else 1)
