"""Classifies arrays from HDF5 files with Accelerate. Run it again after a crash, and it goes on.

torchrun --nproc-per-node 2 accelerate_tiles.py runs/accelerate
"""

import math
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

import riffle
import riffle.hf

EPOCHS = 2


def train(accelerator, folder):
    set_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8 * 6 * 6, 3))
    stream = riffle.Stream("tiles.yaml", batch_size=4)
    loader = riffle.hf.prepare(accelerator, stream)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * math.ceil(len(loader) / accelerator.gradient_accumulation_steps)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    held_out = riffle.Stream("tiles.yaml", batch_size=4, split="validation", evaluation=True)
    validation = riffle.hf.prepare(accelerator, held_out)

    if saved := sorted(folder.glob("step-*/complete")):
        accelerator.load_state(saved[-1].parent)

    while stream.epoch < EPOCHS:
        model.train()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
            if accelerator.sync_gradients and stream.step % 4 == 0:
                checkpoint = accelerator.save_state(folder / f"step-{stream.step:09}")
                accelerator.wait_for_everyone()
                (checkpoint / "complete").touch()

        model.eval()
        with torch.no_grad():
            right = [accelerator.gather_for_metrics(model(b["image"]).argmax(1) == b["label"]) for b in validation]
        accelerator.print(f"{torch.cat(right).sum()} of {len(torch.cat(right))} right")


def main(folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False)
    train(accelerator, folder)
    accelerator.free_memory()  # the model must go before the process group: if it goes last, gloo can deadlock
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
