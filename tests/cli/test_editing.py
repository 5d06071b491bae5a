"""The policy's schema serves editors, and the completion scripts serve shells."""

import json
import re
import shutil
import subprocess

import jsonschema
import pytest
from ruamel.yaml import YAML

from giveway._policy.load import parse_policy
from giveway._protocol.errors import UserError
from tests.support import ROOT, giveway, lacking


@pytest.fixture(scope="module")
def schema():
    return json.loads(giveway("schema").stdout)


def test_the_schema_describes_keys_and_offers_no_default_in_the_wrong_unit(schema):
    team = schema["properties"]["teams"]["additionalProperties"]["properties"]

    assert team["limit"]["description"] == "The most GPUs that its running jobs may hold."
    assert '"default":' not in json.dumps(schema)


@pytest.mark.parametrize(
    "wrong",
    [
        {"team_defaults": {"guarantee": 1}},
        {"tiers": {"standard": {"name": "gold"}}},
        {"tiers": {"standard": {"share": 250}}},
        {"kubernetes": {"topology": {"row": "a-label"}}},
        {"preemption": {"grace": "soon"}},
        {"reservations": {"fan": {"start": 0}}},
        {"reservations": {"fan": {"start": 0, "duration": "1h", "on_trace_clock": True}}},
    ],
)
def test_the_schema_refuses_what_the_loader_does(schema, wrong):
    with pytest.raises(UserError):
        parse_policy(json.dumps(wrong))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, schema)


def test_the_schema_takes_our_policies_and_refuses_a_wrong_one(schema):
    texts = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.DOTALL)
    texts += [
        (ROOT / name).read_text() for name in ("examples/policy.yaml", "deploy/systemd/policy.yaml")
    ]
    for text in texts:
        # To an editor, a date is text.
        as_json = json.dumps(YAML(typ="safe", pure=True).load(text), default=str)
        jsonschema.validate(json.loads(as_json), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"teams": {"a": {"guarantee": -1}}}, schema)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sim", "simulate"),
        ("run --time-l", "--time-limit"),
        ("check pyproject.t", "pyproject.toml"),
    ],
)
def test_bash_completes(typed, offered):
    script = giveway("completion", "bash").stdout
    ask = f"""
        COMP_WORDS=(giveway {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p giveway | grep -oP '(?<=-F )\\S+'); echo "${{COMPREPLY[@]}}"
    """

    done = subprocess.run(["bash"], input=script + ask, capture_output=True, text=True, cwd=ROOT)

    assert done.stdout.split() == [offered]


def test_fish_completes():
    fish = shutil.which("fish") or lacking("fish")
    script = giveway("completion", "fish").stdout
    script += "\ncomplete -C 'giveway sim'; complete -C 'giveway run --time-l'"

    done = subprocess.run([fish, "--no-config"], input=script, capture_output=True, text=True)

    offered = [line.split()[0] for line in done.stdout.splitlines()]
    assert (offered, done.stderr) == (["simulate", "--time-limit"], "")


def test_zsh_completes(tmp_path):
    zsh = shutil.which("zsh") or lacking("zsh")
    (tmp_path / "script").write_text(giveway("completion", "zsh").stdout)
    # Only its line editor completes, so the keys go to a second zsh in a terminal.
    keys = """
        zmodload zsh/zpty; zpty inner zsh -f
        zpty -w inner 'autoload compinit; compinit -u -D; eval "$(<script)"; echo rea""dy'
        zpty -w inner 'giveway() { echo "$@" >> typed }'
        zpty -r inner seen '*ready*'
        zpty -w inner $'giveway sim\\t'; zpty -w inner $'giveway run --checkp\\t'
        zpty -w inner exit; zpty -r inner
    """

    done = subprocess.run([zsh, "-fc", keys], cwd=tmp_path, capture_output=True, text=True)

    assert (tmp_path / "typed").read_text() == "simulate\nrun --checkpoint\n", done.stdout
