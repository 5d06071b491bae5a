"""A Lightning run that gives way. Arguments: epochs, and optionally devices.

giveway run --checkpoint on-notice -- python train_lightning.py 500
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader
from toy import fingerprint, make_data, make_model

from giveway.checkpoint.lightning import GiveWay


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch, index):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.global_rank == 0:
            print(f"step {self.global_step + 1} loss {loss.item():.6f}")
        return loss

    def validation_step(self, batch, index):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.global_rank == 0:
            print(f"validation after {self.global_step}: {loss.item():.6f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)]

    def train_dataloader(self):
        return DataLoader(make_data(), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(make_data(), batch_size=96)


model, give_way = Regression(), GiveWay(save_every=1000)
trainer = lightning.Trainer(
    max_epochs=int(sys.argv[1]),
    devices=int(sys.argv[2]) if sys.argv[2:] else 1,
    callbacks=[give_way],
    num_sanity_val_steps=0,
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(model, ckpt_path=give_way.latest())
if trainer.is_global_zero:
    print(f"finished with weights {fingerprint(model)}")
