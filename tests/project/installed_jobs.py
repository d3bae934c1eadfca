"""Small jobs for an installed copy, as `python installed_jobs.py README EXTRA...` in an empty folder.

Each uses Riffle and one extra, and nothing else.
"""

import json
import os
import re
import runpy
import sys
from pathlib import Path
from subprocess import run

import pyarrow as pa
import pyarrow.parquet as pq

import riffle

TEXTS = [f"to be or not to be, {number} times" for number in range(100)]
TOKENS = {"sources": ["tokens.parquet"], "pack": {"length": 8}}


def command(*arguments):
    run([Path(sys.executable).with_name("riffle"), *arguments], check=True)


def readme(path):
    for name in ("web", "code"):
        Path("data", name).mkdir(parents=True)
    pq.write_table(pa.table({"text": TEXTS[:60]}), "data/web/part.parquet")
    Path("data/code/part.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS[60:]))
    pq.write_table(pa.table({"input_ids": [[1, 2, 3, 4]] * 16}), "tokens.parquet")
    page, seen = Path(path).read_text(), []
    Path("mix.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"saved": None, "train": seen.extend})
    assert sorted(seen) == sorted(TEXTS)


def tokenize():
    import tokenizers

    letters = {letter: number for number, letter in enumerate(["</s>", *sorted(set("".join(TEXTS))), "to", "be"])}
    model = {"type": "BPE", "vocab": letters, "merges": ["t o", "b e"]}
    tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": model})).save("tokenizer.json")
    recipe = {"sources": ["data/web", "data/code"], "tokenize": {"tokenizer": "tokenizer.json"}, "pack": {"length": 64}}
    with riffle.Stream(recipe, 4, evaluation=True) as stream:
        found = [token for batch in stream for token in batch["input_ids"][batch["loss_mask"]].tolist()]
    assert found == [letters[token] for text in TEXTS for token in [*re.findall("to|be|.", text), "</s>"]]


def hdf5():
    import h5py

    rows = [[number, -number] for number in range(10)]
    with h5py.File("rows.h5", "w") as file:
        file.create_dataset("x", data=rows, compression="gzip")
    with riffle.Stream("rows.h5", 10, evaluation=True) as stream:
        assert [batch["x"].tolist() for batch in stream] == [rows]


def delta():
    import deltalake

    deltalake.write_deltalake("table", pa.table({"id": [1, 2, 3]}))
    deltalake.DeltaTable("table").delete("id = 2")
    with riffle.Stream("table", 10) as stream:
        assert [sorted(batch["id"]) for batch in stream] == [[1, 3]]


def zarr():
    import zarr

    zarr.create_array("rows.zarr", shape=(3,), dtype="i8")[:] = [1, 2, 3]
    with riffle.Stream("rows.zarr", 10, evaluation=True) as stream:
        assert [batch["array"].tolist() for batch in stream] == [[1, 2, 3]]


def lance():
    import lance

    lance.write_dataset(pa.table({"id": [1, 2, 3]}), "table.lance").delete("id = 2")
    with riffle.Stream("table.lance", 10, evaluation=True) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[1, 3]]


def tfrecord():
    write = runpy.run_path(Path(__file__).parents[1] / "support" / "record_files.py")
    Path("rows.tfrecord").write_bytes(write["framed"](write["example"]({"id": number}) for number in (1, 2)))
    with riffle.Stream("rows.tfrecord", 10, evaluation=True) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[1, 2]]


def array_record():
    write = runpy.run_path(Path(__file__).parents[1] / "support" / "record_files.py")
    write["write_array_record"]("rows.array_record", [write["example"]({"id": number}) for number in (1, 2)])
    with riffle.Stream("rows.array_record", 10, evaluation=True) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[1, 2]]


def image():
    from PIL import Image

    Path("photos").mkdir()
    Image.new("RGB", (12, 9), (10, 20, 30)).save("photos/0.png")
    with riffle.Stream({"sources": ["photos"], "decode": {"bytes": {"image": {"size": 2}}}}, 1) as stream:
        assert [batch["bytes"].tolist() for batch in stream] == [[[[[10, 20, 30]] * 2] * 2]]


def audio():
    import soundfile

    Path("sounds").mkdir()
    soundfile.write("sounds/0.flac", [0.25] * 8000, 8000)
    with riffle.Stream({"sources": ["sounds"], "decode": {"bytes": {"audio": {"rate": 16_000}}}}, 1) as stream:
        [[wave]] = [batch["bytes"] for batch in stream]
    assert len(wave) == 16_000 and abs(wave[8000] - 0.25) < 0.001


def plot():
    command("plan", "mix.yaml", "--plot", "plan.png")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def torch():
    loader = riffle.torch.DataLoader(riffle.Stream(TOKENS, 2), num_workers=1)
    assert [batch["input_ids"].sum().item() for batch in loader] == [40] * 4


def hf():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    arguments = transformers.TrainingArguments("out", max_steps=2, save_steps=1, report_to=[], use_cpu=True)
    for resume in (None, "out/checkpoint-1"):
        stream = riffle.Stream(TOKENS, 2)
        result = riffle.hf.Trainer(model, arguments, train_dataset=stream).train(resume_from_checkpoint=resume)
        assert (result.global_step, stream.position) == (2, 4)


def trl():
    import transformers
    from trl import SFTConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    arguments, stream = SFTConfig("out", max_steps=2, use_cpu=True, bf16=False), riffle.Stream(TOKENS, 2)
    riffle.trl.SFTTrainer(model, arguments, train_dataset=stream, processing_class=transformers.ByT5Tokenizer()).train()
    assert stream.position == 4


def lightning():
    import lightning

    seen = []

    class Counter(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch["input_ids"].sum().item())

        def configure_optimizers(self):
            return None

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(Counter(), riffle.lightning.DataModule(TOKENS, 2))
    assert seen == [40] * 4


def torchtitan():
    from torch.distributed import pipelining

    # torchtitan asks for a nightly PyTorch. It imports these names from there, for its distributed MoE alone.
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    sizes = {"max_context_length": 8, "num_tokens_per_microbatch": 16}
    config = riffle.torchtitan.DataLoader.Config(recipe=TOKENS, repeat=False)
    loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)
    assert [microbatch.input.sum().item() for microbatch in loader] == [40] * 4


def megatron():
    from megatron.core import parallel_state
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    assert next(riffle.megatron.DataIterator(TOKENS, 2))["tokens"].tolist() == [[1, 2, 3, 4] * 2] * 2


def jax():
    import jax

    jax.config.update("jax_platforms", "cpu")
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    assert [batch["input_ids"].sum() for batch in riffle.jax.DataLoader(TOKENS, 2, sharding)] == [40] * 4


def ray():
    import ray.train

    assert callable(riffle.ray.serve) and callable(ray.train.get_context)
    command("ray", "start", "--help")


if __name__ == "__main__":
    readme(sys.argv[1])
    for extra in sys.argv[2:]:
        globals()[extra.replace("-", "_")]()
