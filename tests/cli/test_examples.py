"""`giveway examples` writes all of its files or none, and never overwrites one."""

from tests.support import assert_refused, giveway


def test_a_second_run_restores_only_what_is_missing(tmp_path):
    giveway("examples", tmp_path)
    assert "already in" in giveway("examples", tmp_path).stdout
    (tmp_path / "jobs.csv").unlink()

    assert "Wrote 1 file to" in giveway("examples", tmp_path).stdout
    assert (tmp_path / "jobs.csv").exists()


def test_a_changed_file_is_kept_and_nothing_is_written(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("teams: {mine: {}}\n")

    assert_refused(giveway("examples", tmp_path), "policy.yaml is already there and differs")

    assert list(tmp_path.iterdir()) == [policy]
    assert policy.read_text() == "teams: {mine: {}}\n"


def test_a_failure_half_way_leaves_nothing_behind(tmp_path):
    obstacle = tmp_path / "systemd"
    obstacle.touch()

    assert_refused(giveway("examples", tmp_path), "cannot write", "Nothing was written")

    assert list(tmp_path.iterdir()) == [obstacle]
