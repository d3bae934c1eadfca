"""Teaches a tiny chat model to prefer one of two answers with TRL. Run it again after a crash, and it goes on.

python make_chat_data.py
torchrun --nproc-per-node 2 dpo_pairs.py runs/dpo
"""

import sys
from pathlib import Path

from transformers.trainer_utils import get_last_checkpoint
from trl import DPOConfig

import riffle
import riffle.trl

GLOBAL_BATCH = 8
ON_CPU = {"use_cpu": True, "bf16": False}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)  # every rank will look for a checkpoint in it
    args = DPOConfig(str(folder), num_train_epochs=2, learning_rate=1e-3, logging_steps=4, save_steps=4, **ON_CPU)
    stream = riffle.Stream("pairs.yaml", GLOBAL_BATCH // args.world_size)
    trainer = riffle.trl.DPOTrainer("data/model", args=args, train_dataset=stream)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
