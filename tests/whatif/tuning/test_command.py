"""These tests run `giveway simulate --tune` on histories whose best policy is known."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from giveway import whatif
from giveway._policy.load import parse_policy
from tests.processes import finish, start_giveway
from tests.support import assert_refused, eventually, giveway
from tests.web.checks import check_page
from tests.whatif.tuning.histories import ROUND, SLOW_TO_PREEMPT, csv_of, rounds

BUSY = csv_of(*rounds(range(15)))


@pytest.fixture
def tuned(tmp_path):
    return tmp_path / "better.yaml"


@pytest.fixture
def words(file, tuned):
    def of(history, policy=SLOW_TO_PREEMPT):
        inputs = [file(history), "--nodes=1x8", "--policy", file(policy, "policy.yaml")]
        return ["simulate", *inputs, "--tune", str(tuned)]

    return of


@pytest.fixture
def tune(words, tuned):
    def run(*inputs):
        tuned.unlink(missing_ok=True)
        done = giveway(*words(*inputs), "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["tuning"]

    return run


def comment_of(path):
    lines = path.read_text().partition("\n\n")[0].splitlines()
    return " ".join(line.removeprefix("#").strip() for line in lines)


@pytest.mark.long
def test_it_finds_the_one_wrong_key_and_keeps_the_rest_of_the_file(words, tuned, page):
    html = tuned.with_suffix(".html")

    done = giveway(*words(BUSY), "--html", html)

    assert done.returncode == 0, done.stderr
    assert tuned.read_text().partition("\n\n")[2] == SLOW_TO_PREEMPT.replace("1h", "1m")
    for said in (done.stdout, comment_of(tuned)):
        assert "chose 1 change to your policy, and the gain held" in said
        assert "- preemption.min_runtime: 1m (was 1h)" in said
        assert "A new run is safe from most preemption for 1m. Over 6 variants" in said
    assert "mean delay  work redone" in done.stdout
    assert giveway("check", tuned).returncode == 0
    page.goto(html.as_uri())
    assert "the gain held" in page.locator("#tuning .good").inner_text()
    assert {"your policy", "chosen"} <= {
        *page.locator("#tuning .chart-legend li").all_inner_texts()
    }
    assert check_page(page, "tuning").count("preemption.min_runtime") == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_rest_of_the_history_gives_the_verdict_and_has_no_part_in_the_choice(tune, tuned, file):
    first = list(rounds(range(9)))
    spanning = f"other,experiment,{9 * ROUND - 60},{{}},1,never"
    last = f"lab,standard,{15 * ROUND},60,1,never"
    greedy = (f"other,standard,{number * ROUND // 4},600,8,never" for number in range(36, 61))

    rest = [*rounds(range(9, 15)), last]

    unlike = tune(csv_of(*first, spanning.format(500), *greedy))
    warning = comment_of(tuned)
    alike = tune(csv_of(*first, spanning.format(61), *rest))

    assert (alike["verdict"], unlike["verdict"]) == ("held", "did-not-hold")
    left_over = f"other,experiment,{9 * ROUND},1,1,never"
    alone = whatif.simulate(file(csv_of(left_over, *rest)), nodes="1x8", policies=tuned)
    assert alike["check"]["mean_delays_s"][0][1] == alone["results"][0]["delay_s"]["mean"]
    for key in ("changes", "rejected", "trade_off", "first_part", "replays"):
        assert alike[key] == unlike[key]
    assert "did not hold, so keep your own" in warning


@pytest.mark.slow
def test_it_says_so_if_the_policy_is_the_best_already(tune, tuned):
    best = SLOW_TO_PREEMPT.replace("1h", "1m")

    tuning = tune(BUSY, best)

    assert (tuning["verdict"], tuning["ended_by"]) == ("nothing-better", "finished")
    assert (tuning["changes"], tuning["check"]) == ([], None)
    assert not any(point["is_chosen"] for point in tuning["trade_off"])
    assert tuned.read_text().partition("\n\n")[2] == best
    assert "found no policy that is clearly better" in comment_of(tuned)


@pytest.mark.slow
def test_a_gain_from_one_burst_is_not_taken(tune):
    calm = rounds(range(1, 15), short_jobs_after=4000)

    tuning = tune(csv_of(*rounds([0]), *calm))

    assert tuning["verdict"] == "nothing-better"
    assert {each["gain"] for each in tuning["rejected"]} == {"one-window"}


@pytest.mark.slow
def test_a_mean_is_not_bought_with_the_wait_for_a_guarantee(tune):
    small = [f"guest,standard,{n * 1200},1000,2,on-notice" for n in range(30) for _ in range(4)]
    large = [f"owner,standard,{n * 4900 + 400},600,8,on-notice" for n in range(7)]

    tuning = tune(csv_of(*small, *large), "teams: {owner: {guarantee: 8}}")

    [start] = (point for point in tuning["trade_off"] if not point["changes"])
    quickest = min(tuning["trade_off"], key=lambda point: point["mean_delay_s"])
    assert quickest["mean_delay_s"] < 0.9 * start["mean_delay_s"]
    assert "guarantee_wait_mean_s" in quickest["worse"]
    assert tuning["verdict"] == "nothing-better"


def test_when_time_runs_out_it_says_so_and_writes_a_policy(file, tuned):
    done = giveway("simulate", file(BUSY), "--nodes=1x8", "--tune", tuned, "--tune-for=0.001s")

    assert "a longer --tune-for may find more" in done.stdout
    assert "The search ran out of time before it had found a policy" in comment_of(tuned)
    assert "There may still be one." in comment_of(tuned)
    assert parse_policy(tuned.read_text()) == parse_policy("")


def timed(first_part, rest):
    """Return a patch by which each replay takes so many seconds, by a clock of its own."""
    return f"""
import time, types
from giveway.whatif._tuning import replays, tuner

clock = types.SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)

def replay(part, task, on_finished, real=replays._replay):
    clock.now += {rest} if {THE_CHECK} else {first_part}
    return real(part, task, on_finished)

replays._replay = replay
replays.time = tuner.time = clock
tuner.usable_cores = lambda: 1
"""


def test_a_change_that_time_left_unproven_is_shown_on_the_rest_but_not_made(words, tuned, page):
    html = tuned.with_suffix(".html")
    with started([*words(BUSY), "--html", str(html)], timed(20, rest=20)) as process:
        tuning = json.loads(finish(process).stdout)["tuning"]

    assert (tuning["verdict"], tuning["ended_by"], tuning["changes"]) == ("unproven", "time", [])
    assert (tuning["unproven"]["title"], tuning["check"]["gain"]) == ("min_runtime: 1m", "clear")
    assert 3 <= tuning["check"]["variants"] < 6
    assert tuned.read_text().partition("\n\n")[2] == SLOW_TO_PREEMPT
    longer = f"{tuning['time_wanted_s'] // 60}m"
    page.goto(html.as_uri())
    for said in (comment_of(tuned), page.locator("#tuning").inner_text()):
        assert "The most promising, which is unproven, is 'min_runtime: 1m'" in said
        assert f"--tune-for {longer} should settle it" in said

    tuned.unlink()
    with started([*words(BUSY), "--tune-for", longer], timed(20, rest=20)) as process:
        assert json.loads(finish(process).stdout)["tuning"]["verdict"] == "held"


@pytest.mark.slow
def test_a_choice_is_checked_on_three_variants_however_slow_the_rest_is(words):
    with started(words(BUSY), timed(0.1, rest=1000)) as process:
        tuning = json.loads(finish(process).stdout)["tuning"]

    assert (tuning["verdict"], tuning["check"]["variants"]) == ("held", 3)


@pytest.mark.slow
@pytest.mark.long
def test_the_number_of_cores_has_no_part_in_the_result(words, tuned):
    results = []
    for cores in (1, 3):
        tuned.unlink(missing_ok=True)
        patch = f"from giveway.whatif._tuning import tuner; tuner.usable_cores = lambda: {cores}"
        with started(words(BUSY), patch) as process:
            results.append(json.loads(finish(process).stdout)["tuning"])

    assert results[0] == results[1]


def hanging(condition):
    """Return a patch by which some replays run until they are abandoned, on two cores."""
    return f"""
import os, sys, time
from giveway.whatif._tuning import replays, tuner

def replay(part, task, on_finished, real=replays._replay):
    if {condition}:
        os.write(2, b"hanging\\n")
        while True:
            on_finished()
            time.sleep(0.01)
    return real(part, task, on_finished)

replays._replay = replay
tuner.usable_cores = lambda: 2
"""


SECOND_CHANGE = "len(task.candidate) == 2"
THE_CHECK = "part.jobs[0].record.submit"


@contextlib.contextmanager
def started(words, patch):
    pipe = subprocess.PIPE
    process = start_giveway([*words, "--json"], patch=patch, stdout=pipe, stderr=pipe)
    try:
        yield process
    finally:
        process.kill()


def hung_workers(process):
    for _ in range(2):
        assert "hanging\n" in iter(process.stderr.readline, "")
    workers = psutil.Process(process.pid).children(recursive=True)
    assert len(workers) == 2
    return workers


def press_ctrl_c(process):
    """A terminal signals every process of the command."""
    workers = hung_workers(process)
    for each in (*workers, process):
        each.send_signal(signal.SIGINT)
    return workers


@pytest.mark.parametrize(
    ("presses", "verdict"), [(1, "held"), pytest.param(2, "unchecked", marks=pytest.mark.slow)]
)
def test_ctrl_c_keeps_the_best_so_far_and_leaves_no_process(words, tuned, presses, verdict):
    patch = hanging(SECOND_CHANGE if presses == 1 else f"{SECOND_CHANGE} or {THE_CHECK}")
    with started(words(BUSY), patch) as process:
        workers = [worker for _ in range(presses) for worker in press_ctrl_c(process)]
        done = finish(process)

    tuning = json.loads(done.stdout)["tuning"]
    assert (done.returncode, tuning["ended_by"], tuning["verdict"]) == (130, "interrupt", verdict)
    assert "Traceback" not in done.stderr
    assert parse_policy(tuned.read_text()).preemption.min_runtime == 60
    assert not any(worker.is_running() for worker in workers)


def has_ended(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        return worker.status() == psutil.STATUS_ZOMBIE
    return True


def test_workers_end_when_the_command_is_killed(words):
    with started(words(BUSY), hanging(True)) as process:
        workers = hung_workers(process)
        process.kill()
        finish(process)

    eventually(lambda: all(map(has_ended, workers)))


def test_a_worker_that_is_killed_ends_the_command_with_the_cause(words, tuned):
    with started(words(BUSY), hanging(True)) as process:
        victim, other = hung_workers(process)
        victim.kill()
        done = finish(process)

    assert (done.returncode, has_ended(other)) == (2, True)
    assert "was killed, perhaps for lack of memory" in done.stderr
    assert list(tuned.parent.glob("better*")) == []


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--policy policy.yaml --tune policy.yaml", "is read, and would be overwritten"),
        ("--tune history", "is read, and would be overwritten"),
        ("--tune policy.yaml", "give the policy to start from as --policy"),
        ("--tune new --html new", "--tune and --html name one file"),
        ("--tune new --until 5", "--tune cannot go with"),
        ("--tune new --policy policy.yaml --policy default", "starts from one policy"),
        ("--tune-for 1m", "Add --tune FILE"),
        ("--tune missing/new", "cannot write missing/new"),
    ],
)
def test_what_it_could_not_use_is_refused_before_any_replay(words, tmp_path, more, said):
    words(BUSY)

    done = giveway("simulate", "history", "--nodes=1x8", *more.split(), cwd=tmp_path)

    assert_refused(done, said)
    assert (done.stdout, sorted(os.listdir(tmp_path))) == ("", ["history", "policy.yaml"])
    assert (tmp_path / "policy.yaml").read_text() == SLOW_TO_PREEMPT


@pytest.mark.parametrize("rows", [list(rounds(range(5))), list(rounds([0], 0)) * 50])
def test_a_history_that_has_no_two_parts_is_refused(words, rows):
    assert_refused(giveway(*words(csv_of(*rows))), "is too short for --tune")
