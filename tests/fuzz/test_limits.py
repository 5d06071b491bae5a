"""The limits of the manual: what is just inside one is read, and what is past it is refused."""

import gzip
import json

import pytest

from giveway._drivers.kubernetes.checkpoints.token_reviews import TokenReviewCache
from giveway._protocol.errors import UserError
from giveway._protocol.secret_files import read_secret
from tests.fuzz import readers, samples
from tests.fuzz.test_fuzz import check_the_words_of

MIB = 1 << 20
HEADER = "job,submit,duration,gpus\n"
READERS_OF_DOCUMENTS = [readers.history, readers.fleet, readers.quotas, readers.audited]


def laughs():
    """A billion values, in a few hundred bytes."""
    levels = (f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 10))
    return "\n".join(["apiVersion: v1", "l0: &l0 ha", *levels])


def teams(count):
    return json.dumps({"teams": {f"t{n}": {} for n in range(count)}})


def tiers(count):
    return json.dumps({"tiers": {f"t{n}": {} for n in range(count)}, "default_tier": "t0"})


def tree(depth):
    return json.dumps({"teams": {n: {"parent": n - 1} if n else {} for n in range(depth)}})


def nested(depth):
    return '{"kind": "List", "items": [' + "[" * depth + "]" * depth + "]}"


PAST = {
    "a large policy": (readers.policy, lambda: "#" * (4 * MIB + 1), "4 MiB"),
    "a packed policy": (readers.policy, lambda: gzip.compress(b"#" * 5 * MIB), "4 MiB"),
    "aliases in a policy": (readers.policy, laughs, "200,000"),
    "an alias in itself": (readers.policy, lambda: "teams: &a {b: *a}", "contains it"),
    "a deep policy": (readers.policy, lambda: "teams: " + "[" * 100_000, "50 deep"),
    "a long value": (readers.policy, lambda: "currency: " + "x" * 1001, "1,000"),
    "many teams": (readers.policy, lambda: teams(5001), "5,000"),
    "many tiers": (readers.policy, lambda: tiers(101), "100"),
    "a deep tree": (readers.policy, lambda: tree(33), "32"),
    "a long duration": (readers.policy, lambda: "preemption: {grace: 36501d}", "100 years"),
    "a large kubeconfig": (readers.kubeconfig, lambda: "#" * (16 * MIB + 1), "16 MiB"),
    "aliases in a kubeconfig": (readers.kubeconfig, laughs, "200,000"),
    "many lines": (readers.history, lambda: HEADER + "\n" * 5_000_000, "5,000,000 lines"),
    "a long line": (readers.history, lambda: f"{HEADER}1,0,9,1\n{'x' * MIB}\n", "1 MiB"),
    "many keys": (readers.audited, lambda: json.dumps(dict.fromkeys(range(1001))), "1,000 keys"),
    "a large item": (readers.audited, lambda: f'{{"items": ["{"x" * 66 * MIB}"]}}', "64 MiB"),
    "a large scrape": (readers.audited, lambda: samples.SCRAPE + "#" * 64 * MIB, "64 MiB"),
    "many nodes": (readers.fleet, lambda: "node,gpus\ng[1-999999]h[1-999999],8\n", "100,000"),
    "many GPUs": (readers.fleet, lambda: "node,gpus,count\ng,1000,1001\n", "1,000,000"),
    "a large node": (readers.fleet, lambda: "node,gpus\ng,1025\n", "1,024"),
    "a long name": (readers.fleet, lambda: f"node,gpus\n{'g' * 254},8\n", "253"),
}
INSIDE = {
    "teams": (readers.policy, lambda: teams(5000), lambda read: len(read.teams) == 5000),
    "tiers": (readers.policy, lambda: tiers(100), lambda read: len(read.tiers) == 100),
    "a tree": (readers.policy, lambda: tree(32), lambda read: len(read.ancestors("31")) == 32),
    "a node": (readers.fleet, lambda: f"node,gpus\n{'g' * 253},1024\n", lambda f: f.gpus == 1024),
}


def saved(folder, content):
    (folder / "input").write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / "input")


def refusal(read, name):
    with pytest.raises(UserError) as refused:
        read(name)
    check_the_words_of(refused.value)
    return str(refused.value).replace(name, "")


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit_is_refused_with_its_name(case, tmp_path):
    read, content, limit = PAST[case]

    assert limit in refusal(read, saved(tmp_path, content()))


@pytest.mark.slow
@pytest.mark.parametrize("case", INSIDE)
@pytest.mark.long
def test_at_a_limit_is_read(case, tmp_path):
    read, content, is_whole = INSIDE[case]

    assert is_whole(read(saved(tmp_path, content())))


@pytest.mark.parametrize("read", READERS_OF_DOCUMENTS)
@pytest.mark.parametrize(
    ("content", "limit"),
    [
        pytest.param(gzip.compress(b"\n" * 8 * MIB) * 2000, "250 times", id="gzip"),
        pytest.param(laughs(), "alias", id="aliases"),
        pytest.param(nested(100_000), "200 levels", id="deep JSON"),
        pytest.param("apiVersion: v1\nitems: " + "[" * 100_000, "200 levels", id="deep YAML"),
    ],
)
def test_bombs_are_refused_by_every_reader(read, content, limit, tmp_path):
    assert limit in refusal(read, saved(tmp_path, content))


@pytest.mark.parametrize("read", READERS_OF_DOCUMENTS)
def test_a_huge_file_is_refused_unread(read, tmp_path):
    with (tmp_path / "input").open("wb") as file:
        file.truncate((4 << 30) + 1)

    assert "4 GiB" in refusal(read, file.name)


def test_a_file_with_no_end_is_no_policy_kubeconfig_or_token():
    assert "4 MiB" in refusal(readers.policy, "/dev/zero")
    assert "16 MiB" in refusal(readers.kubeconfig, "/dev/zero")
    with pytest.raises(OSError, match="1 MiB"):
        read_secret("/dev/zero")


def test_bad_tokens_use_up_an_allowance_and_good_ones_do_not():
    guard = TokenReviewCache()
    for number in range(1000):
        assert guard.charge("busy node", 0)
        guard.accept(f"token {number}", "a pod", "busy node", 0)

    assert sum(guard.charge("flood", 0) for _ in range(1000)) == 200
    assert sum(guard.charge("flood", 1) for _ in range(1000)) == 5
    assert guard.charge("another", 1)
    assert [guard.get("token 0", at) for at in (59, 60)] == ["a pod", None]
