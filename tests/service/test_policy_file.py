"""A policy file that is not whole must never lift a limit."""

import os

import pytest

from giveway._protocol.errors import UserError
from giveway._service import policy_file as module
from giveway._service.policy_file import PolicyFile

FIRST = "teams:\n  a:\n    limit: 1\n"
WHOLE = FIRST + "  b:\n    limit: 16\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "policy.yaml").write_text(WHOLE)
    return tmp_path / "policy.yaml"


def applies(file):
    return any(file.poll(lambda policy: None) for _ in range(3))


def replace_by(make):
    return lambda path: path.unlink() or make(path)


DAMAGE = {
    "empty": (lambda path: path.write_text(""), "is empty"),
    "only a heading": (lambda path: path.write_text("# Made by a script\n---\n\n"), "is empty"),
    "cut in a number": (lambda path: path.write_text(WHOLE[:-2]), "cut off inside a line"),
    "zeroed": (lambda path: path.write_bytes(bytes(len(WHOLE))), "policy.yaml"),
    "removed": (lambda path: path.unlink(), "No such file"),
    "a folder": (replace_by(os.mkdir), "Is a directory"),
    "a broken link": (replace_by(lambda path: path.symlink_to("nowhere")), "No such file"),
}


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_never_applied(path, name, restarted, monkeypatch):
    monkeypatch.setattr(module, "_DOUBT_LASTS", 0, raising=False)
    file = PolicyFile(path, optional=True)
    before = file.policy
    damage, cause = DAMAGE[name]

    damage(path)
    if restarted:
        file = PolicyFile(path, optional=True, last_good=file.text)

    assert not applies(file)
    assert (file.policy, file.text) == (before, WHOLE)
    assert cause in file.problem


def test_a_file_applies_only_once_its_writer_has_closed_it(path):
    file = PolicyFile(path)

    with path.open("w") as writer:
        print("teams:\n  a: {limit: 2}", file=writer, flush=True)
        assert not applies(file)
        assert "still being written" in file.problem
        print("  b: {limit: 3}", file=writer)

    assert applies(file)
    assert (list(file.policy.teams), file.problem) == (["a", "b"], None)


@pytest.mark.parametrize("confirmed_by", ["time", "a comment"])
def test_a_file_that_has_only_lost_its_end_waits(path, confirmed_by, monkeypatch):
    file = PolicyFile(path)

    path.write_text(FIRST)
    assert not applies(file)
    assert "may be cut short" in file.problem
    if confirmed_by == "time":
        monkeypatch.setattr(module, "_DOUBT_LASTS", 0)
    else:
        path.write_text(f"{FIRST}# b has left\n")

    assert applies(file)
    assert list(file.policy.teams) == ["a"]


@pytest.mark.parametrize("text", ["{}", WHOLE.rstrip(), WHOLE.replace("16", "1")])
def test_a_change_that_is_meant_applies_at_once(path, text):
    file = PolicyFile(path)

    path.write_text(text)

    assert applies(file)
    assert (file.text, file.problem) == (text, None)


def test_a_first_server_takes_an_empty_file_unless_it_is_being_written(path):
    with path.open("w"), pytest.raises(UserError, match="still being written"):
        PolicyFile(path)

    assert PolicyFile(path).problem is None


def test_a_policy_from_a_pipe_is_read_once_and_kept():
    reading, writing = os.pipe()
    os.write(writing, WHOLE.encode())
    os.close(writing)
    file = PolicyFile(module.Path(f"/dev/fd/{reading}"))

    assert not applies(file)
    os.close(reading)
    assert (list(file.policy.teams), file.problem) == (["a", "b"], None)


def test_a_pipe_in_place_of_the_file_is_not_waited_for(path):
    file = PolicyFile(path)

    replace_by(os.mkfifo)(path)

    assert not applies(file)
    assert "not an ordinary file" in file.problem


def entry(name, day, place="nodes: [n0]"):
    return f"  {name}: {{{place}, start: 2127-01-{day}T08:00Z, duration: 4h}}\n"


KEPT = WHOLE + "reservations:\n" + entry("kept", 11)
BOOKED = KEPT + entry("gone", 12)


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BOOKED, KEPT),
        (BOOKED + "currency: EUR\n", KEPT),
        (BOOKED, KEPT + entry("clash", 11, "team: a, nodes: [n0]")),
    ],
    ids=["the last line", "more than it", "with a clash"],
)
def test_a_deleted_reservation_ends_though_the_change_is_not_accepted(path, old, new, restarted):
    path.write_text(old)
    file = PolicyFile(path)
    currency = file.policy.currency

    def poll():
        def objection(policy):
            return "they clash" if "clash" in policy.reservations else None

        return [file.poll(objection) for _ in range(3)]

    path.write_text(new)
    if restarted:
        file = PolicyFile(path, last_good=old)
    else:
        assert any(poll())

    assert (list(file.policy.reservations), file.policy.currency) == (["kept"], currency)
    path.write_text(old)
    assert any(poll())
    assert list(file.policy.reservations) == ["kept", "gone"]


@pytest.mark.parametrize("text", ["", WHOLE[:-2], WHOLE + "reservations: ["])
def test_a_damaged_file_ends_no_reservation(path, text):
    path.write_text(text)

    file = PolicyFile(path, last_good=BOOKED)

    assert not applies(file)
    assert list(file.policy.reservations) == ["kept", "gone"]
