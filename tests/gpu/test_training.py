"""A training that is preempted ends with the weights of one that was left alone."""

import shlex
import sys

import pytest

from tests.checkpoint.runs import EXAMPLES, HERE, ON_THE_CPU, holds_at, need, story

# Dropout draws from the device's own generator, so that has to be restored too.
TRAINING = [str(EXAMPLES / "train_pytorch.py"), "3"]
SAY_DEVICE = "import torch; print('cuda' if torch.cuda.is_available() else 'cpu')"


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.frameworks]),
    ]
)
def device(request, machine):
    """Start a server for one card, and return the kind of device that PyTorch should use."""
    if request.param == "cpu":
        need("torch")
        machine.serve(gpus=1)
        return "cpu"
    whole = [card for card in request.getfixturevalue("real_cards") if card.slices is None]
    if not whole:
        pytest.skip("needs a GPU without MIG")
    need("torch")
    machine.environment["CUDA_VISIBLE_DEVICES"] = whole[0].uuid
    machine.environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # It makes cuBLAS repeatable.
    machine.serve(gpus=None)
    return "cuda"


def test_a_preempted_training_resumes_to_the_same_weights(machine, device):
    settings = map("=".join, ON_THE_CPU.items()) if device == "cpu" else []
    python = ["env", *settings, sys.executable]

    def submit(*words):
        return machine.submit(f"exec {shlex.join([*python, *words])}", "--checkpoint on-notice")

    if submit("-c", SAY_DEVICE).reaches("done").standard_output().strip() != device:
        pytest.skip("needs a build of PyTorch that can use this GPU")
    left_alone = submit(*TRAINING)
    assert left_alone.exit_code() == 0, left_alone.output()

    steps = [5, 17]
    preempted = submit(str(HERE / "paced.py"), ",".join(map(str, steps)), *TRAINING)
    for step in steps:
        holds_at(preempted, step)
        assert machine.submit("true", "--tier critical").exit_code() == 0

    assert preempted.exit_code() == 0, preempted.output()
    assert (preempted["preemptions"], preempted["at_notice"]) == (len(steps), "saved")
    expected = story(left_alone.standard_output())
    assert expected[-1].startswith("finished with weights ")
    assert story(preempted.standard_output()) == expected
