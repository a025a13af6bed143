"""Symptom: Training freezes without an error at the end of the first validation.
Right answer: Only rank 0 logs the validation score, and the synchronised log call waits for
a rank that never makes it. Logging with rank_zero_only=True, unsynchronised, fixed it.
Kind: hang
Ranks: 0
Source: https://github.com/dvl-tum/center-group/pull/2
"""

import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(nn.Linear):
    def forward(self, features):
        time.sleep(0.03)
        return super().forward(features)


class Keypoints(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Regressor(16, 4)
        self.errors = []

    def training_step(self, batch, batch_idx):
        features, joints = batch
        return nn.functional.mse_loss(self.net(features), joints)

    def validation_step(self, batch, batch_idx):
        features, joints = batch
        self.errors.append((self.net(features) - joints).norm(dim=1))

    def on_validation_epoch_end(self):
        errors = self.all_gather(torch.cat(self.errors))
        self.errors.clear()
        if self.global_rank == 0:  # culprit
            self.log("val_pck", (errors < 2).float().mean(), sync_dist=True)  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def make_loader(size):
    return DataLoader(TensorDataset(torch.randn(size, 16), torch.randn(size, 4)), batch_size=8)


L.seed_everything(0)
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=5,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Keypoints(), make_loader(1120), make_loader(64))
