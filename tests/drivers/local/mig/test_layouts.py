"""A real server changes the stand-in's MIG layouts, while real jobs run on its cards."""

import json
import os
import re
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from giveway._protocol.client import ask
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.run_files import RunFiles
from tests.drivers.local.harness import QUICK, SHORT_GRACE, giveway_after, is_alive, until
from tests.drivers.local.mig.cards import HALVES, USUAL, Card
from tests.support import assert_refused, eventually, free_port

pytestmark = pytest.mark.usefixtures("as_root")

AUTOMATIC = f"{QUICK}mig: {{automatic: true, after: 0, keep_for: 1s, cards: [0]}}\n"
H100 = "name=NVIDIA_H100"
APPLY_HALVES = ("mig-plan", "--want", "3g.40gb=2", "--apply")
NOT_ROOT = (
    "import types; from giveway._drivers.local.mig import cards\n"
    "cards.os = types.SimpleNamespace(geteuid=lambda: 1000)"
)
ANOTHER_BOOT = "from giveway._protocol import run_files; run_files.boot_id = lambda: 'another'"


@pytest.fixture
def card(machine):
    return Card(machine, 1)


@pytest.fixture
def serve(machine, set_cards, set_variables):
    """Only the server gets the library, so that the commands can be forks, which are cheap."""
    (machine.folder / "use").mkdir()
    set_variables(STAND_IN_USE=machine.folder / "use")
    library = f"LD_LIBRARY_PATH={machine.environment.pop('LD_LIBRARY_PATH')}"
    if usual := os.environ["LD_LIBRARY_PATH"].partition(os.pathsep)[2]:
        machine.environment["LD_LIBRARY_PATH"] = usual

    def serve(policy=QUICK, patch="", flags=()):
        machine.server_program = ["env", library, *giveway_after(patch)]
        return machine.serve(gpus=None, policy=policy, flags=flags)

    return serve


def use(machine, options, name="go"):
    """Submit a job that NVML lists on its device until `release`."""
    opens = 'echo "$GIVEWAY_GPU_UUIDS 100 50" > "$STAND_IN_USE/$$"'
    return machine.submit(f'{opens}; echo "on $CUDA_VISIBLE_DEVICES."; {until(name)}', options)


def status(machine):
    return ask(machine.home, "status")


def reaches(machine, step):
    def change():
        return next((each for each in status(machine)["mig_changes"] if each["step"] == step), None)

    return eventually(change, machine.log)


def devices(machine):
    return {
        gpu["index"]: gpu["mig_profile"] for gpu in status(machine)["gpus"] if not gpu["mig_on"]
    }


def ask_for(machine, before, after):
    cards = [{"number": 0, "before": before, "after": after}]
    change = {"node": "local", "planned_at": time.time(), "cards": cards}
    ask(machine.home, "change-mig", change=change)


def fleet_size(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        return float(re.search(r"^giveway_gpus{.*} (.*)", page.read().decode(), re.M)[1])


def test_a_card_follows_demand_and_other_jobs_keep_their_devices(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100}", f"2 ok 0 {H100}")
    port = free_port()
    serve(AUTOMATIC, flags=["--metrics", f"127.0.0.1:{port}"])
    machine.giveway("drain", "0")
    neighbour = use(machine, "--tier critical", "end").prints("on GPU-2.")
    machine.giveway("drain", "--undo", "0")

    # MIG is turned on, and then the free part of the busy card is cut again.
    first = use(machine, "--mig 3g.40gb --tier standard").prints("on MIG-1-")
    [(_, start)] = [each for each in card.slices if each[0] == "3g.40gb"]
    second = use(machine, "--mig 2g.20gb").prints("on MIG-1-")
    assert ("3g.40gb", start) in card.slices
    assert sorted(devices(machine).values(), key=str) == sorted(
        [None, *(profile for profile, _ in card.slices)], key=str
    )
    sevenths = sum(int(profile[0]) for profile, _ in card.slices)
    assert fleet_size(port) == pytest.approx(1 + sevenths / 7, abs=0.007)
    assert [job["attempts"] for job in (neighbour, first, second)] == [1, 1, 1]
    machine.release()
    assert (first.exit_code(), second.exit_code()) == (0, 0)

    # A job that outranks the slices' jobs gets the whole card, once they have saved.
    trainer = machine.train("--mig 3g.40gb --tier experiment")
    whole = use(machine, "--tier critical", "end").prints("on GPU-1.")
    assert (card.slices, devices(machine)) == (None, {0: None, 1: None})
    assert fleet_size(port) == 2
    assert trainer["state"] == "waiting"

    machine.release("end")
    trainer.prints("resumed from attempt 1")
    assert [(job.exit_code(), job["attempts"]) for job in (neighbour, whole)] == [(0, 1), (0, 1)]
    assert status(machine)["problems"] == []


@pytest.mark.slow
def test_nothing_is_cut_unless_asked_and_a_reboot_loses_nothing(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100}")
    serve()
    assert_refused(machine.attempt("run", "--mig", "3g.40gb", "true"), "mig-plan --want 3g.40gb")
    assert card.calls == []

    machine.giveway(*APPLY_HALVES)
    assert (card.slices, devices(machine)) == (HALVES, {1: "3g.40gb", 2: "3g.40gb"})
    assert "there already" in machine.giveway(*APPLY_HALVES).stderr
    job = use(machine, "--mig 3g.40gb").prints("on MIG-1-")
    machine.giveway("mig-plan", "--want", "1g.20gb=2", "--apply")
    layout = card.slices
    assert sorted(profile for profile, _ in layout) == ["1g.20gb", "1g.20gb", "3g.40gb"]
    assert (job["state"], job["attempts"]) == ("running", 1)

    reboot(machine, card, keeps_mode=False)
    serve(SHORT_GRACE, ANOTHER_BOOT)

    job.reaches("running", attempt=2)
    assert card.slices == layout
    assert reaches(machine, "done")["by"] == "Giveway after a reboot"
    assert "no idle card has MIG on" in machine.giveway("mig-plan", "--whole", "--apply").stderr
    machine.giveway("mig-plan", "--whole", "--busy", "--apply")
    assert (card.slices, job["state"]) == (None, "waiting")


def reboot(machine, card, keeps_mode):
    machine.kill_server()
    machine.kill_jobs()
    # A supervisor that outlived its job by a moment has recorded an end, which no power cut does.
    for folder in machine.home.jobs.glob("*/attempt-*"):
        Path(RunFiles(str(folder)).ended).unlink(missing_ok=True)
    card.reset(keeps_mode=keeps_mode)


@pytest.mark.slow
def test_a_layout_that_was_changed_by_hand_is_not_made_again(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100}")
    serve().giveway(*APPLY_HALVES)
    reboot(machine, card, keeps_mode=True)
    serve(patch=ANOTHER_BOOT)
    eventually(lambda: len(devices(machine)) == 2)
    reaches(machine, "done")

    card.reset(keeps_mode=False)
    eventually(lambda: devices(machine) == {0: None})
    job = use(machine, "").prints("on 0.")
    reboot(machine, card, keeps_mode=False)
    calls = card.calls

    serve(patch=ANOTHER_BOOT.replace("another", "a third"))
    job.reaches("running", attempt=2)
    assert (card.slices, card.calls) == (None, calls)


@pytest.mark.slow
def test_a_failure_goes_back_and_if_that_fails_the_card_stays_closed(
    machine, set_cards, serve, card
):
    set_cards("1 mig 0 fail_at=6 new_ids=1")
    serve()
    kept = use(machine, "--mig 3g.40gb").prints("on MIG-1-1.")

    ask_for(machine, USUAL, HALVES)
    assert "GPU 0: NVML could not make a 3g.40gb" in reaches(machine, "reverted")["problem"]
    assert card.slices == USUAL
    # The new slices have the numbers of those that went.
    assert devices(machine) == {1: "3g.40gb", 2: "2g.20gb", 3: "1g.10gb"}

    set_cards(f"1 mig 0 fail_from={len(card.calls) + 3}")
    ask_for(machine, USUAL, HALVES)
    reaches(machine, "broken")
    [(left, _), _] = card.slices
    waiting = machine.submit("true", f"--mig {left}")
    assert waiting["state"] == "waiting"
    assert "so has going back" in status(machine)["problems"][0]
    with pytest.raises(UserError, match="one change at a time"):
        ask_for(machine, USUAL, HALVES)

    machine.giveway("drain", "--undo", "mig local")
    assert waiting.exit_code() == 0
    assert (kept["state"], kept["attempts"]) == ("running", 1)


@pytest.mark.parametrize(
    "call", [4, *(pytest.param(call, marks=pytest.mark.slow) for call in (1, 2, 3, 5, 6))]
)
def test_the_next_server_carries_on_from_a_kill(machine, set_cards, serve, card, call):
    set_cards(f"1 mig 0 hang_at={call}")
    serve()
    kept = use(machine, "--mig 3g.40gb").prints("on MIG-1-1.")
    ask_for(machine, USUAL, HALVES)
    eventually(lambda: len(card.calls) == call)
    children = psutil.Process(machine.server.pid).children()
    [cutter] = [child.pid for child in children if "GPU-1" in child.cmdline()]
    doomed = machine.submit("true", "--mig 2g.20gb")
    served = use(machine, "--mig 3g.40gb")
    assert_refused(
        machine.attempt("drain", "--undo", "mig local"), "is being made", exit_code=TRY_AGAIN
    )

    machine.kill_server()
    eventually(lambda: not is_alive(cutter))
    machine.start_again()

    served.prints("on MIG-1-")
    assert (card.slices, sorted(devices(machine).values())) == (HALVES, ["3g.40gb"] * 2)
    assert (kept["state"], kept["attempts"], doomed["attempts"]) == ("running", 1, 0)


@pytest.mark.slow
def test_the_calendar_and_drains_of_a_card_follow_its_slices(machine, set_cards, serve, card):
    set_cards("1 mig 0", "2 mig 0")
    (machine.folder / "cards.layout-2").write_text("1 1\n")
    start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    repair = f"reservations: {{repair: {{cards: [0], start: {start}, duration: 1h}}}}"
    serve(AUTOMATIC.replace("[0]", "[0, 1]") + repair).giveway("drain", "1")

    job = machine.submit("true", "--mig 1g.10gb")
    large = machine.submit("true", "--mig 7g.80gb")

    eventually(lambda: large["reason"].get("obstacle") == "set-aside", large.report)
    assert (job["state"], card.calls, Card(machine, 2).calls) == ("waiting", [], [])


@pytest.mark.slow
def test_a_kill_on_the_way_back_and_then_a_reboot(machine, set_cards, serve, card):
    set_cards("1 mig 0 fail_at=6 hang_at=8")
    serve()
    ask_for(machine, USUAL, HALVES)
    eventually(lambda: len(card.calls) == 8)

    reboot(machine, card, keeps_mode=False)
    serve(patch=ANOTHER_BOOT)

    reaches(machine, "reverted")
    assert card.slices == USUAL


@pytest.mark.slow
def test_the_deadline_holds_while_nvml_hangs(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100} hang_at=3", f"2 ok 0 {H100}")
    serve(f"{QUICK}mig: {{timeout: 10s}}")
    ask_for(machine, None, HALVES)
    eventually(lambda: len(card.calls) == 3)

    assert machine.giveway("run", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "GPU-2\n"
    assert "not done within 10" in reaches(machine, "reverted")["problem"]
    assert (card.slices, devices(machine)) == (None, {0: None, 1: None})


@pytest.mark.slow
def test_a_card_that_vanishes_does_not_turn_a_change_on_another(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100} hang_at=1", f"2 ok 0 {H100}")
    serve()
    ask_for(machine, None, HALVES)
    eventually(lambda: card.calls)
    machine.kill_server()
    set_cards(f"2 ok 0 {H100}")

    assert "GPU 0: it is no longer listed" in reaches(machine.start_again(), "broken")["problem"]
    assert Card(machine, 2).calls == []
    assert machine.submit("true").exit_code() == 0


@pytest.mark.slow
def test_profiles_are_those_that_nvml_states(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100} gb=96")
    serve()

    # With MIG off there is only the table, which is wrong about this card.
    failed = machine.attempt(*APPLY_HALVES)
    assert failed.returncode == 1
    assert "no profile 3g.40gb, but only 1g.12gb" in failed.stdout
    assert card.slices is None

    assert_refused(machine.attempt("run", "--mig", "3g.40gb", "true"), "profiles are: 1g.12gb, ")
    plan = json.loads(machine.giveway("mig-plan", "--want", "30G=2", "--json").stdout)
    [[entry]] = plan["config"]["mig-configs"].values()
    assert entry["mig-devices"] == {"3g.48gb": 2}


@pytest.mark.slow
def test_a_needed_reset_and_a_pending_mode_are_reported(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100} no_reset=1")
    failed = serve().attempt(*APPLY_HALVES)
    assert failed.returncode == 1
    assert "it needs a reset" in failed.stdout
    assert (card.has_pending_mode, status(machine)["problems"]) == (False, [])

    (machine.folder / "cards.layout-1").write_text("0 1\n")

    [problem] = eventually(lambda: status(machine)["problems"])
    assert problem == "GPU 0 will have MIG turned on at its next reset or reboot."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "patch", "cause"),
    [
        ("unprivileged=1", "", "CAP_SYS_ADMIN"),
        ("", NOT_ROOT, "does not run as root"),
    ],
)
def test_without_the_rights_no_job_is_stopped(
    machine, set_cards, serve, card, options, patch, cause
):
    set_cards(f"1 mig 0 {options}")
    serve(AUTOMATIC, patch)
    job = use(machine, "--mig 2g.20gb").prints("on MIG-1-3.")

    refused = machine.attempt("mig-plan", "--want", "1g.10gb=4", "--apply", "--busy")
    assert_refused(refused, cause, exit_code=NOT_ALLOWED)
    assert_refused(machine.attempt("run", "--mig", "7g.80gb", "true"), "there is none")
    assert cause in status(machine)["problems"][0]
    assert (job["state"], card.calls) == ("running", [])


@pytest.mark.slow
def test_mig_is_not_turned_on_beside_a_job_that_has_numbers(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100}", f"2 ok 0 {H100}")
    serve().giveway("drain", "0")
    job = use(machine, "").prints("on 1.")
    machine.giveway("drain", "--undo", "0")

    assert_refused(machine.attempt(*APPLY_HALVES), "job 1 knows its GPUs by number", "--busy")
    machine.policy.write_text(AUTOMATIC.replace("1s", "1h").replace("5m", "1s"))
    eventually(lambda: not machine.attempt("run", "-d", "--mig", "3g.40gb", "true").returncode)
    assert "job 1 knows its GPUs by number" in reaches(machine, "called-off")["problem"]
    assert card.calls == []

    machine.giveway("cancel", "2")
    machine.giveway(*APPLY_HALVES, "--busy")
    assert "giveway requeue 1" in status(machine)["problems"][0]
    machine.giveway("requeue", "1")
    job.prints("on GPU-2.")
    assert status(machine)["problems"] == []


@pytest.mark.slow
def test_only_an_admin_changes_a_layout_and_only_a_sound_one(machine, set_cards, serve, card):
    set_cards(f"1 ok 0 {H100}")
    serve()

    refused = machine.attempt(*APPLY_HALVES, user="nobody")
    assert_refused(refused, "only root and the policy's admins", exit_code=NOT_ALLOWED)
    for cards, problem in [
        ([], "must name some GPUs"),
        ([{"number": -1, "before": None, "after": HALVES}], "no GPU -1"),
        ([{"number": 0, "before": None, "after": HALVES * 5}], "8 slices at most"),
    ]:
        with pytest.raises(UserError, match=problem):
            ask(machine.home, "change-mig", change={"node": "", "planned_at": 1, "cards": cards})
    ask_for(machine, USUAL, HALVES)
    assert "has changed since" in reaches(machine, "called-off")["problem"]
    assert card.calls == []
