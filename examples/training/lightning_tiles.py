"""Classifies arrays from HDF5 files with Lightning. Run it again after a crash, and it goes on.

python lightning_tiles.py runs/lightning
"""

import sys
from pathlib import Path

import numpy as np
import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import riffle.lightning


def augment(batch):
    """Runs in the workers. Each sample has a seed of its own, so it is flipped the same way after a resume."""
    batch["label"][~batch.valid] = -100  # fillers then count for nothing
    flips = np.array([np.random.default_rng(seed).random() < 0.5 for seed in batch.seed])
    batch["image"][flips] = batch["image"][flips, :, :, ::-1]
    return batch.torch()


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 3))

    def training_step(self, batch):
        losses = nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"], reduction="none")
        return losses.mean()  # 0 for a lone filler, where the default reduction gives NaN

    def validation_step(self, batch):
        right = self.layers(batch["image"]).argmax(1) == batch["label"]
        self.log("right", right.float().sum(), reduce_fx="sum", sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(folder):
    seed_everything(0)
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=2,
        accumulate_grad_batches=2,
        val_check_interval=6,
        callbacks=ModelCheckpoint(folder, every_n_train_steps=3, save_last=True),
        logger=False,
    )
    data = riffle.lightning.DataModule("tiles.yaml", batch_size=4, transform=augment, num_workers=2)
    last = folder / "last.ckpt"
    trainer.fit(Classifier(), datamodule=data, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
