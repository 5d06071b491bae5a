"""These tests check that saved objects are read whole, or refused with the cause."""

import json

import pytest

from giveway._protocol.errors import UserError
from giveway._sources.files.kubectl import kind_of
from tests.audit.dumps import as_yaml
from tests.fuzz import readers, samples
from tests.support import assert_refused, giveway

NODE, POD = samples.NODE, samples.RUNNING_POD
READERS = [readers.audited, readers.history, readers.fleet, readers.quotas]


def saved(folder, text, name="saved"):
    (folder / name).write_text(text)
    return str(folder / name)


def page(kind, items, token=None, version="7"):
    metadata = {"resourceVersion": version, "continue": token}
    return {"kind": f"{kind}List", "apiVersion": "v1", "metadata": metadata, "items": items}


def test_a_list_in_yaml_that_is_cut_after_any_line_is_refused(tmp_path):
    lines = as_yaml(samples.listed(NODE, POD)).splitlines(keepends=True)
    assert lines[-1] == "kind: List\n"

    for kept in range(2, len(lines)):
        with pytest.raises(UserError, match="cut short"):
            readers.audited(saved(tmp_path, "".join(lines[:kept])))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("rest", ["", "---\n" + as_yaml(NODE)], ids=["last", "before another"])
def test_every_reader_refuses_a_list_that_is_cut_short(tmp_path, read, rest):
    text = as_yaml(samples.listed(NODE, POD)).removesuffix("kind: List\n")

    with pytest.raises(UserError, match="cut short: no 'kind: List'"):
        read(saved(tmp_path, text + rest))


@pytest.mark.parametrize(("last", "cut_at"), [(POD, "spec"), (POD, "status"), (NODE, "status")])
def test_a_last_object_that_is_cut_short_is_refused(tmp_path, last, cut_at):
    last = last | {"metadata": last["metadata"] | {"resourceVersion": "7"}}
    text = as_yaml(NODE, last)

    with pytest.raises(UserError, match=f"its last {last['kind']} is not whole"):
        readers.audited(saved(tmp_path, text[: text.rindex(f"\n{cut_at}:")]))


@pytest.mark.parametrize("read", READERS[1:])
@pytest.mark.parametrize("kind", ["Pod", ""])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_list_without_its_last_page_is_refused(tmp_path, read, kind, sort_keys):
    pages = [samples.listed(NODE), page(kind, [POD], token="more", version="")]
    text = "\n".join(json.dumps(each, sort_keys=sort_keys) for each in pages)

    with pytest.raises(UserError, match="the last page is missing"):
        read(saved(tmp_path, text))


def test_an_audit_takes_pages_from_several_files_in_any_order(tmp_path):
    nodes = saved(tmp_path, json.dumps(page("Node", [NODE])), "nodes")
    first = saved(tmp_path, json.dumps(page("Pod", [POD], token="more")), "first")
    last = saved(tmp_path, json.dumps(page("Pod", [])), "last")

    assert giveway("audit", nodes, last, first).returncode == 0
    assert_refused(giveway("audit", nodes, first), "first", "the last page is missing")


def test_an_error_that_was_saved_in_place_of_a_list_is_refused(tmp_path):
    error = {"kind": "Status", "status": "Failure", "message": "pods is forbidden"}

    with pytest.raises(UserError, match="error from the API server, 'pods is forbidden'"):
        readers.audited(saved(tmp_path, json.dumps([page("Node", [NODE]), error])))


def test_lists_that_were_joined_with_no_separator_are_refused_at_the_second(tmp_path):
    nodes = as_yaml(samples.listed(NODE))
    line = nodes.count("\n") + 2

    with pytest.raises(UserError, match=f"line {line}: the key 'items' is there twice.*put ---"):
        readers.audited(saved(tmp_path, nodes + as_yaml(samples.listed(POD))))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("kind: Pod\nmetadata:\n\tname: a\n", "line 3: .*indented with a tab"),
        ("kind: Pod\nmetadata: &a {}\nspec: *a\n", "line 3: it has YAML aliases"),
        ("kind: Pod\nmetadata:\n  name: 'a", "line 3: .*cut short .found unexpected end"),
    ],
)
def test_an_error_in_yaml_names_the_line_and_the_cause(tmp_path, text, said):
    with pytest.raises(UserError, match=said):
        readers.audited(saved(tmp_path, text))


def test_kinds_have_the_names_of_their_resources():
    kinds = ["Pod", "PriorityClass", "Topology", "Gateway", "Endpoints"]

    names = [kind_of({"kind": kind}) for kind in kinds]

    assert names == ["pods", "priorityclasses", "topologies", "gateways", "endpoints"]
