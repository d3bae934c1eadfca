"""TRL's preparation of raw conversations, as `python -m benchmarks.peers.trl DATA`.

It runs in Riffle's own environment, so that both use one version of `tokenizers`.
"""

import json
import os
import sys
import tempfile
import time

import datasets
import transformers
import trl

from benchmarks.workloads import PACKED, SEQUENCE_LENGTH


def main(data, scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{data}/tokenizer")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = trl.SFTConfig(
        scratch,
        packing=True,
        max_length=SEQUENCE_LENGTH,
        assistant_only_loss=True,
        dataset_num_proc=len(os.sched_getaffinity(0)),
        per_device_train_batch_size=PACKED.batch_size,
        use_cpu=True,
    )
    start = time.monotonic()
    rows = datasets.load_dataset("json", data_files=f"{data}/rows/*.jsonl", split="train", cache_dir=scratch)
    trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    prepared = time.monotonic() - start
    learnt = sum(int(batch["labels"][batch["labels"] != -100].sum()) for batch in trainer.get_train_dataloader())
    print(json.dumps({"prepared": prepared, "seconds": time.monotonic() - start, "learnt": learnt}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(sys.argv[1], folder)
