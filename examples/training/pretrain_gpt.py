"""Pretrains a tiny GPT. Run it again after a crash, on any number of processes, and it goes on.

torchrun --nproc-per-node 2 pretrain_gpt.py runs/gpt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import riffle
import riffle.torch

STEPS, GLOBAL_BATCH, VOCABULARY, LENGTH, WIDTH, HEADS = 20, 8, 256, 32, 32, 2
END = 0  # the token that closes each document


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, position_ids, segment_ids):
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        # A sequence holds several documents. A token sees only its own, up to itself.
        visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        return self.head(self.block(hidden, ~visible.repeat_interleave(HEADS, dim=0)))


def loss_of(model, batch):
    logits = model(batch["input_ids"], batch["position_ids"], batch["segment_ids"])
    # Under `shift: true` the labels are the next tokens. After a document's end comes the next one's start: no target.
    counted = batch["loss_mask"] & (batch["input_ids"] != END)
    return nn.functional.cross_entropy(logits[counted], batch["labels"][counted])


def train(folder):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    stream = riffle.Stream("tokens.yaml", batch_size=GLOBAL_BATCH // dist.get_world_size())
    loader = riffle.torch.DataLoader(stream, riffle.Batch.torch, num_workers=2)

    parts, latest = {"model": model, "optimizer": optimizer, "data": loader}, folder / "latest.pt"
    if latest.exists():
        for name, state in torch.load(latest, weights_only=True).items():
            parts[name].load_state_dict(state)

    batches = iter(loader)
    while stream.step < STEPS:
        batch = next(batches)
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if stream.step % 5 == 0 and dist.get_rank() == 0:  # the data's state is the same on every rank
            print(f"step {stream.step}: loss {loss.item():.3f}")
            folder.mkdir(parents=True, exist_ok=True)
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "partial.pt")
            (folder / "partial.pt").replace(latest)


def main(folder):
    dist.init_process_group("gloo")
    train(folder)  # its model must go before the group: if it goes last, gloo can deadlock
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
