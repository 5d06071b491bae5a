"""The forms in which a cluster is saved, and input that cannot be read."""

import gzip
import io
import json
import re
import shutil

import pytest
from ruamel.yaml import YAML

from tests.audit.dumps import audit, found_in, wasteful
from tests.prometheus import Exporter
from tests.support import ROOT, assert_refused, giveway

SAMPLES = ROOT.parent / "shared/samples"
has_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared/samples")


def as_yaml(*documents):
    YAML(typ="safe").dump_all(json.loads(json.dumps(documents)), text := io.StringIO())
    return text.getvalue()


def as_the_api_lists_them(items):
    kinds = {(each["kind"], each["apiVersion"]) for each in items}
    return "\n".join(
        json.dumps(
            {
                "kind": f"{kind}List",
                "apiVersion": version,
                "items": [
                    {k: v for k, v in each.items() if k not in ("kind", "apiVersion")}
                    for each in items
                    if each["kind"] == kind
                ],
            }
        )
        for kind, version in kinds
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda items: as_yaml({"kind": "List", "items": items}).encode(),
        lambda items: as_yaml(*items).encode("utf-16"),
        lambda items: gzip.compress(json.dumps(items).encode("utf-8-sig")),
        lambda items: as_the_api_lists_them(items).encode(),
    ],
    ids=["YAML", "documents in UTF-16", "gzip", "lists one after another"],
)
def test_every_form_gives_the_same_findings(dump, encode):
    planted = wasteful(dump)
    (dump.folder / "saved").write_bytes(encode(dump.items))

    assert found_in(audit(dump.folder / "saved", dump.scrape())) == planted


def test_the_page_is_not_written_over_what_is_read(dump):
    saved = dump.node("a-1").save()
    before = saved.read_bytes()

    assert_refused(giveway("audit", saved, "--html", saved), "would be overwritten")
    assert saved.read_bytes() == before


def test_standard_input_and_an_exporters_url(dump):
    planted = wasteful(dump)
    with Exporter() as exporter:
        exporter.values = dump.values

        report = audit(
            "-", f"--dcgm=http://{exporter.address}/metrics", input=dump.save().read_text()
        )

    assert found_in(report) == planted


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ('{"items": [{"kind": "Node"', "JSON is damaged or cut short"),
        ("NAME STATUS\nn1 Ready", "neither Kubernetes objects nor DCGM"),
        ("a: [b\nc: d", "neither JSON nor YAML"),
        ("a: &a [x, x]\nb: [*a, *a]", "aliases"),
        ("[" * 100_000, "nested more than 200"),
        ("a: " + "[" * 100_000, "nested more than 200"),
        ('{"kind": "List", "items": []}', "no node is listed"),
        ('{"kind": "Node", "metadata": {"name": "cpu"}}', "none of its nodes has a GPU"),
        ('{"kind": "Pod", "metadata": {"name": "p"}, "spec": 7}', "'p' of pods cannot be read"),
        ('DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="G', "line 1: this is not a whole sample"),
        (
            '{"status": "success", "data": {"result": [{"metric": {}, "values": []}]}}',
            "instant query",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(dump, content, said):
    (dump.folder / "bad").write_text(content)

    assert_refused(giveway("audit", dump.folder / "bad"), "bad", said)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "no NVIDIA GPU, and kubectl has no cluster"),
        (["--window=1d"], "needs --prometheus"),
        (["--prometheus=hush:9090"], "is not a URL"),
        (["--prometheus=https://127.0.0.1", "--prometheus-ca=absent"], "absent: No such file"),
        (["--price=cheap"], "is not a price"),
    ],
)
def test_bad_options(dump, words, said):
    if not words and shutil.which("nvidia-smi"):
        pytest.skip("this machine has GPUs to audit")
    assert_refused(giveway("audit", *words), said)


@has_samples
@pytest.mark.parametrize(
    ("pattern", "gpus", "idle"),
    [("plain-*", 8, 1), ("prometheus-*", 16, 1), ("mig-*", 0.142, 0)],
)
def test_real_dcgm_samples(dump, pattern, gpus, idle):
    report = audit(*SAMPLES.glob(f"dcgm/{pattern}"))

    assert (report["fleet"]["gpus"], report["held"]["gpus"], report["wasted"]["gpus"]) == (
        gpus,
        idle,
        idle,
    )


def facts_in(name):
    """The labels or the amounts of a sample, whichever way it writes them."""
    text = (SAMPLES / "k8s" / name).read_text()
    pairs = re.findall(r"^ *([\w./-]+)(?:=|: +)(\S+)$", text, re.MULTILINE)
    return json.loads(text) if name.endswith(".json") else dict(pairs)


@has_samples
@pytest.mark.parametrize(
    ("labels", "has", "gpus"),
    [
        ("node-labels-h100-whole.json", {"nvidia.com/gpu": "1"}, 1),
        ("node-labels-t4-timesliced.json", "node-capacity-t4-timesliced.json", 1),
        ("node-labels-a100-mig-mixed.txt", {"nvidia.com/mig-2g.10gb": "3"}, 6 / 7),
        ("node-labels-h100-mig-mixed.json", "describe-node-mig-mixed.txt", 8),
        ("node-labels-h100-whole.json", "describe-node-allocatable-p4de.txt", 8),
    ],
)
def test_real_node_samples(dump, labels, has, gpus):
    amounts = has if isinstance(has, dict) else facts_in(has)
    dump.node("n", 0, facts_in(labels), has={k: v for k, v in amounts.items() if k[0].islower()})

    assert dump.audit()["fleet"]["gpus"] == pytest.approx(gpus, rel=0.006)


@has_samples
def test_real_resource_slices(dump):
    dump.pod("claims", 0, "gpu-node-1", [0, 0], resourceClaims=[{"name": "two"}])
    results = [{"driver": "gpu.nvidia.com", "device": f"gpu-{n}"} for n in (0, 1)]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [{"name": "claims"}]}
    dump.add(
        "ResourceClaim",
        {"metadata": {"name": "c", "namespace": "a"}, "status": status},
        "resource.k8s.io/v1",
    )

    report = dump.audit(SAMPLES / "k8s/resourceslices-2x8xh100.yaml", dump.scrape())

    assert (report["fleet"]["gpus"], found_in(report)) == (16, {"a/claims": ("idle", 2)})
