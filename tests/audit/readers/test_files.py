"""These tests check the forms in which a cluster is saved, and files that cannot be read."""

import gzip
import json

import pytest

from tests.audit.dumps import as_yaml, audit, found_in, wasteful
from tests.support import assert_refused, giveway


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
