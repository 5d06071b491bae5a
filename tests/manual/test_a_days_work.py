"""The manual's pipeline, on a real Transformers fine-tune, with all that can befall it."""

import json

import pytest

from tests.checkpoint.runs import ON_THE_CPU, need
from tests.drivers.local.harness import QUICK, Job
from tests.manual.pages import block
from tests.support import eventually

PREPARE = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("base")
torch.save(torch.randint(50, (48, 8)), "data.pt")
print("prepare", file=open("order", "a"))
"""

# A file named `stall-N` keeps task N in its third step until it has notice. `break-N` fails it.
TRAIN = """
import json, os, sys, time
from pathlib import Path

task = os.environ["GIVEWAY_TASK"]
if os.path.exists(f"break-{task}"):
    sys.exit("the data is missing")

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from giveway.checkpoint import has_notice
from giveway.checkpoint.transformers import GiveWay

class Steps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(state.global_step, file=open(f"steps-{task}", "a"))
        if state.global_step == 3 and os.path.exists(f"stall-{task}"):
            os.rename(f"stall-{task}", f"stalled-{task}")
            while not has_notice():
                time.sleep(0.05)

_, _, lr, _, seed = sys.argv
args = TrainingArguments(
    os.environ["GIVEWAY_CHECKPOINT_DIR"], learning_rate=float(lr), seed=int(seed), max_steps=6,
    use_cpu=True, disable_tqdm=True, save_strategy="no",
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.load("data.pt")]
give_way = GiveWay()
model = AutoModelForCausalLM.from_pretrained("base")
trainer = Trainer(model, args, train_dataset=data, callbacks=[Steps(), give_way])
loss = trainer.train(resume_from_checkpoint=give_way.latest(args.output_dir)).training_loss
Path(f"result-{task}.json").write_text(json.dumps([lr, seed, loss]))
"""

EVALUATE = """
import glob, json

json.dump([json.load(open(path)) for path in glob.glob("result-*")], open("summary.json", "w"))
print("evaluate", file=open("order", "a"))
"""


@pytest.mark.frameworks
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("rates", "seeds"), [(3, 2), pytest.param(8, 5, marks=pytest.mark.slow)], ids=["6", "40"]
)
def test_a_sweep_between_a_preparation_and_an_evaluation(reader, rates, seeds):
    need("transformers")
    machine = reader.machine
    machine.serve(policy=QUICK).environment |= ON_THE_CPU
    for name, code in {"prepare": PREPARE, "train": TRAIN, "evaluate": EVALUATE}.items():
        reader.file(f"{name}.py").write_text(code)
    for name in ("stall-1", "stall-2", "stall-3", "break-4", "break-5", "break-6"):
        reader.file(name).touch()
    submitting = block("researcher/sweeps", "prepare.py").partition("giveway wait")[0]
    submitting = submitting.replace(
        "0.1,0.01,0.001", ",".join(f"{n}e-3" for n in range(1, rates + 1))
    )
    reader.types(submitting.replace("=1,2", f"={','.join(map(str, range(seeds)))}"))
    sweep, evaluation = Job(machine, "2"), Job(machine, "3")
    stalled = [reader.file(f"stalled-{number}") for number in (1, 2, 3)]
    eventually(lambda: all(path.exists() for path in stalled), patience=600)

    machine.giveway("update", "2.1", "--time-limit", "1s")
    machine.kill_server()
    machine.start_again()
    Job(machine, "2.1").reaches("timed-out")
    machine.giveway("run", "--gpus", "4", "--tier", "critical", "true")

    assert (sweep.exit_code(), evaluation.exit_code()) == (1, 130)
    assert (sweep["task_numbers"]["failed"], sweep["task_numbers"]["timed-out"]) == ("4-6", "1")
    assert "the data is missing" in machine.giveway("why", "2.5").stdout
    for number in (4, 5, 6):
        reader.file(f"break-{number}").unlink()
    repeating = block("researcher/running-again", "--failed")
    reader.types(repeating.replace("7.12", "2.1").replace(" 7", " 2"))

    assert evaluation.exit_code() == 0
    summary = json.loads(reader.file("summary.json").read_text())
    assert len({(rate, seed) for rate, seed, _ in summary}) == len(summary) == rates * seeds
    assert reader.file("order").read_text().split() == ["prepare", "evaluate"]
    assert [Job(machine, f"2.{number}")["preemptions"] for number in (2, 3)] == [1, 1]
    for number in range(1, rates * seeds + 1):
        assert reader.file(f"steps-{number}").read_text().split() == list("123456"), number
