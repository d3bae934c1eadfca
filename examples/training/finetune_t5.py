"""Fine-tunes a tiny T5 on two tasks with the Trainer. Run it again after a crash, and it goes on.

torchrun --nproc-per-node 2 finetune_t5.py runs/t5
"""

import sys
from pathlib import Path

from transformers import ByT5Tokenizer, T5Config, T5ForConditionalGeneration, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import riffle
import riffle.hf
import riffle.torch

GLOBAL_BATCH = 8
tokenizer = ByT5Tokenizer()


def encode(batch):
    inputs = tokenizer(batch["input"], text_target=batch["target"], padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    return dict(inputs)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)  # every rank will look for a checkpoint in it
    set_seed(0)
    config = T5Config(vocab_size=384, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    args = TrainingArguments(
        str(folder),
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=4,
        use_cpu=True,
        report_to="none",
    )
    train = riffle.Stream("tasks.yaml", GLOBAL_BATCH // args.world_size)
    validation = riffle.Stream("tasks.yaml", 4, split="validation", evaluation=True)
    trainer = riffle.hf.Trainer(
        T5ForConditionalGeneration(config),
        args,
        train_dataset=riffle.torch.IterableDataset(train, encode),
        eval_dataset=riffle.torch.IterableDataset(validation, encode),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
