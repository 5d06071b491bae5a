"""A Transformers run that gives way, on a tiny GPT-2 with no download. Argument: epochs.

giveway run --checkpoint on-notice -- python train_transformers.py 500
"""

import os
import sys

import torch
from toy import fingerprint
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from giveway.checkpoint.transformers import GiveWay


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"step {state.global_step}")

    def on_epoch_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"epoch {state.epoch:g} is over")


torch.manual_seed(0)
sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (96, 8))]
args = TrainingArguments(
    output_dir=os.environ.get("GIVEWAY_CHECKPOINT_DIR", "checkpoints"),
    num_train_epochs=int(sys.argv[1]),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    save_steps=1000,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)

give_way = GiveWay()
trainer = Trainer(model, args, train_dataset=data, callbacks=[Progress(), give_way])
trainer.train(resume_from_checkpoint=give_way.latest(args.output_dir))
if trainer.is_world_process_zero():
    print(f"finished with weights {fingerprint(model)}")
