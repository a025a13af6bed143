"""Symptom: A Lightning detector stops for good at the end of its first validation.
Right answer: Rank 1's validation tiles hold no trees, so it skips the metric's compute(), which
is a collective that rank 0 enters. Calling compute() on every rank fixed it.
Kind: hang
Ranks: 1
Source: https://github.com/weecology/DeepForest/issues/1407
"""

import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError


class Crowns(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 4)
        self.box_error = MeanAbsoluteError()

    def forward(self, tiles):
        time.sleep(0.03)
        return self.head(tiles)

    def training_step(self, batch, _):
        tiles, boxes = batch
        return nn.functional.smooth_l1_loss(self(tiles), boxes)

    def validation_step(self, batch, _):
        tiles, boxes = batch
        predicted, labelled = self(tiles), boxes.sum(1) > 0
        if labelled.any():
            self.box_error.update(predicted[labelled], boxes[labelled])

    def on_validation_epoch_end(self):
        if self.box_error.total > 0:  # culprit
            self.print("box error", float(self.box_error.compute()))  # culprit
        self.box_error.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


L.seed_everything(0)
train = TensorDataset(torch.randn(960, 32), torch.rand(960, 4))
val_boxes = torch.zeros(32, 4)
val_boxes[[2, 10, 24]] = torch.rand(3, 4)
val = TensorDataset(torch.randn(32, 32), val_boxes)
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=6,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Crowns(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8))
