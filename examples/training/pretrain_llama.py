"""Pretrains a tiny Llama on packed documents with the Trainer. Run it again after a crash, and it goes on.

torchrun --nproc-per-node 2 pretrain_llama.py runs/llama
"""

import sys
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import riffle
import riffle.hf

GLOBAL_BATCH = 8


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)  # every rank will look for a checkpoint in it
    set_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    args = TrainingArguments(
        str(folder), max_steps=20, learning_rate=1e-2, logging_steps=5, save_steps=10, use_cpu=True, report_to="none"
    )
    stream = riffle.Stream("tokens.yaml", GLOBAL_BATCH // args.world_size)
    trainer = riffle.hf.Trainer(LlamaForCausalLM(config), args, train_dataset=stream)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
