"""Damaged input gives a valid result or one line that names the cause, and nothing else.

GIVEWAY_FUZZ_EXAMPLES sets how many each test tries, and has it try new ones each time.
"""

import contextlib
import json
import math
import os
from argparse import ArgumentTypeError

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from giveway._cli.commands.admin import mig_plan
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.steering import parse_awaited
from giveway._model import mig
from giveway._model.job import Checkpointing
from giveway._protocol.dates import parse_moment
from giveway._protocol.errors import UserError
from giveway._protocol.save_report import SaveReport
from giveway._protocol.units import parse_duration, parse_memory
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.tres import parse_tres
from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._ranks import SINGLE_PROCESS
from tests.audit.dumps import as_yaml
from tests.drivers.kubernetes.harness import manifests
from tests.fuzz import readers, samples
from tests.fuzz.mutations import NUMBERS, files_of, texts_like, trees_like, words

pytestmark = pytest.mark.long

_EXAMPLES = os.environ.get("GIVEWAY_FUZZ_EXAMPLES")
_LONGEST_MESSAGE = 1000

fuzz = settings(
    max_examples=int(_EXAMPLES or 60),
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def documents_like(*trees):
    as_json = [json.dumps(tree) for tree in trees]
    return st.one_of(
        trees_like(*trees).map(json.dumps),
        trees_like(*trees).map(lambda tree: json.dumps(tree, indent=1)),
        texts_like(*as_json),
        texts_like(*map(as_yaml, trees)),
    )


FILES = {
    "policy": (readers.policy, texts_like(samples.POLICY)),
    "kubeconfig": (readers.kubeconfig, texts_like(samples.KUBECONFIG)),
    "CSV": (readers.history, texts_like(*samples.CSV_JOBS)),
    "sacct": (readers.history, texts_like(samples.SACCT, samples.SACCT.replace("|", ","))),
    "sacct --json": (readers.history, documents_like(samples.SACCT_JSON)),
    "saved pods": (readers.history, documents_like(*samples.CLUSTERS[:3])),
    "nodes": (readers.fleet, texts_like(*samples.NODE_FILES)),
    "nodes in JSON": (readers.fleet, documents_like(samples.SLURM_NODES_JSON, samples.NODE)),
    "sacctmgr": (readers.quotas, texts_like(samples.SACCTMGR)),
    "sacctmgr dump": (readers.quotas, texts_like(samples.SACCTMGR_DUMP)),
    "queues": (readers.quotas, documents_like(*samples.QUEUES)),
    "history for quotas": (readers.quotas, texts_like(*samples.CSV_JOBS)),
    "saved cluster": (readers.audited, documents_like(*samples.CLUSTERS)),
    "Slurm's tables": (readers.audited, texts_like(*samples.SLURM_TABLES)),
    "scrape": (readers.audited, texts_like(samples.SCRAPE)),
    "saved answer": (readers.audited, documents_like(samples.INSTANT_ANSWER)),
}
WORDS = {
    "duration": (parse_duration, ["90", "1h30m", "2 hours, 5 min", "1-02:03:04", "P1DT5M"]),
    "moment": (
        lambda text: parse_moment(text).at,
        ["Fri 15 Jan 2027 5:30 pm", "2027-01-15T17:00:00+01:00", "tomorrow 8:00 Europe/Berlin"],
    ),
    "memory": (parse_memory, ["512M", "1.5 GiB"]),
    "checkpoint": (Checkpointing.parse, ["on-notice", "30m"]),
    "quantity": (thousandths, ["500m", "1.5Gi", "12e3"]),
    "MIG profile": (lambda t: mig.slice_of("H100", mig.parse_profile(t)), ["1c.3g.40gb+me"]),
    "slice wanted": (mig_plan._wanted_slices, ["3g.40gb=2", "16G=4"]),
    "awaited": (parse_awaited, ["prepare, train.1,4-9 a.b"]),
    "host list": (expand_hostlist, ["a[01-03,7]b[1-2],c"]),
    "resources": (parse_tres, ["cpu=4,mem=8.5G,gres/gpu:a100=2,gres/gpu=2"]),
    "save report": (
        lambda text: vars(SaveReport.decode(text.encode(errors="surrogatepass"))),
        ['{"seconds": 12.5, "continues": true, "ago": 3}'],
    ),
}


@contextlib.contextmanager
def refusing_with(*kinds):
    try:
        yield
    except kinds as error:
        check_the_words_of(error)


def check_the_words_of(error):
    said = str(error)
    assert not isinstance(error, UnicodeError)
    if isinstance(error, UserError):
        assert said.isprintable(), said
        assert len(said) < _LONGEST_MESSAGE, said
    assert "set_int_max_str_digits" not in said
    assert "invalid literal" not in said


@pytest.mark.parametrize("kind", FILES)
@fuzz
@given(data=st.data())
def test_files(kind, data, tmp_path):
    read, texts = FILES[kind]
    (path := tmp_path / "input").write_bytes(data.draw(files_of(texts)))

    with refusing_with(UserError):
        read(str(path))


@pytest.mark.parametrize("kind", WORDS)
@fuzz
@given(data=st.data())
def test_words(kind, data):
    parse, valid = WORDS[kind]
    text = data.draw(texts_like(*valid) | st.lists(words, max_size=4).map("".join))

    with refusing_with(ValueError, ArgumentTypeError):
        found = readers.printable(parse(text))
        assert not isinstance(found, int | float) or math.isfinite(found)


@st.composite
def pods(draw):
    """Only what an API server could send, which holds whole numbers to 32 bits."""
    names = draw(st.lists(st.sampled_from(list(samples.POD_KEYS)), max_size=4))
    valid = samples.POD_KEYS
    keys = {f"giveway.dev/{n}": draw(st.just(valid[n]) | texts_like(valid[n])) for n in names}
    resources = st.sampled_from(
        ["cpu", "memory", "nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "x/y"]
    )
    asks = draw(st.dictionaries(resources, st.sampled_from([*NUMBERS, "1"]), max_size=2))
    where = draw(
        st.sampled_from([{}, {"nodeName": "n1"}, {"nodeName": "n1", "schedulerName": "x"}])
    )
    return samples.typed("Pod", manifests.pod("odd", annotations=keys, asks=asks, **where))


@fuzz
@given(pods())
def test_an_odd_pod_stops_no_other(pod):
    good = samples.typed("Pod", manifests.pod("good", 1, nodeSelector={manifests.HOSTNAME: "n2"}))
    nodes = [samples.NODE, samples.typed("Node", manifests.node("n2", 9))]

    _, members = readers.scheduled([*nodes, samples.RUNNING_POD, pod, good])

    assert members["a/good"].node == "n2"


@fuzz
@given(trees_like(samples.FUSSY_POD["spec"]), trees_like(samples.JOB["spec"]))
def test_an_odd_spec_stops_no_step(pod, job):
    odd = [samples.FUSSY_POD | {"spec": pod}, samples.JOB | {"spec": job}]

    readers.scheduled([samples.NODE, samples.RUNNING_POD, *odd])


@fuzz
@given(data=st.data())
def test_answers_of_prometheus(data):
    answer = data.draw(files_of(trees_like(samples.RANGE_ANSWER).map(json.dumps)))

    with refusing_with(UserError):
        readers.from_prometheus(answer)


@fuzz
@given(data=st.data())
def test_checkpoint_manifests(data, tmp_path):
    (tmp_path / "weights").write_bytes(b"")
    valid = {"format": 1, "files": {"weights": [0, 0]}}
    (tmp_path / manifest.NAME).write_bytes(data.draw(files_of(documents_like(valid))))

    try:
        found = manifest.find_damage(str(tmp_path), SINGLE_PROCESS)
    except CheckpointError as error:
        found = str(error)
        assert "a later release" in found
    assert found is None or found.isprintable()
