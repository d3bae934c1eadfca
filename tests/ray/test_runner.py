import json
import shutil

import pytest
import tokenizers

import riffle
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.runners.ray import ray_runner
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.service.access.recipes import recipe_at
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.cache.store_cache import StoreCache
from riffle_server.storage.state.store import Store
from tests.deploy.isolation import isolated, run
from tests.ray.cluster import ray_cluster
from tests.support.servers import RIFFLE, run_riffle, write_recipe


def write_texts(folder):
    words = [f"w{number}" for number in range(20_000)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["<eos>", *words])}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder / "texts").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    for shard in range(40):
        rows = [{"text": " ".join(words[shard * 50 + row :][: row + 1])} for row in range(50)]
        (folder / "texts" / f"{shard:02}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"tokenize": {"tokenizer": "tokenizer.json"}, "pack": {"length": 64}, "splits": {"train": 9, "test": 1}}
    return write_recipe(folder / "mix.yaml", {"sources": [{"path": "texts"}], **settings})


def stored(state):
    return {path.relative_to(state): path.read_bytes() for path in state.rglob("*.record")}


@isolated()
def test_ray_leaves_in_the_store_just_what_a_local_scan_does(tmp_path):
    recipe = write_texts(tmp_path)
    local = run(RIFFLE, "index", recipe, "--json", "--state", tmp_path / "local")
    with ray_cluster(workers=2, cpus=1):
        assert run(RIFFLE, "index", recipe, "--json", "--ray", "--state", "shared", cwd=tmp_path) == local
        assert stored(tmp_path / "shared") == stored(tmp_path / "local")

        for shard in (31, 22):
            (tmp_path / "texts" / f"{shard}.jsonl").write_text('{"text": "w1"}\n{"text": \n{"text": "w2"}\n')
        failed = run_riffle("index", recipe, "--ray", "--state", tmp_path / "shared")
        assert failed.stderr.splitlines()[-1].startswith("DataError: ")
        assert "22.jsonl" in failed.stderr
        assert "Traceback" not in failed.stderr


@isolated()
def test_tasks_are_few_at_a_time_carry_no_tokenizer_and_need_a_shared_store(tmp_path):
    recipe, store = recipe_at(str(write_texts(tmp_path))), Store(str(tmp_path / "state"))
    with ray_cluster(workers=2, cpus=1), ray_runner(store.location) as runner:
        progress, sizes, in_flight, remote = Progress(), [], [], runner._remote

        class Recorder:
            def remote(self, packed, *others):
                sizes.append(len(packed))
                in_flight.append(len(sizes) - len(finished))
                return remote.remote(packed, *others)

        finished, result = [], runner._result
        runner._remote, runner._result = Recorder(), lambda each: finished.append(each) or result(each)
        Catalog(store, StoreCache(tmp_path, 0, store), runner).find(recipe, "train", progress=progress)
        assert len(sizes) == 2 * 40, "one task scans each shard, and one tokenizes it"
        assert max(in_flight) == 16
        assert max(sizes) < (tmp_path / "tokenizer.json").stat().st_size / 20
        assert progress.done == progress.total

        # A node whose folder of that name is its own would find nothing there.
        with ray_runner(str(tmp_path / "unshared")) as lonely:
            shutil.rmtree(tmp_path / "unshared")
            with pytest.raises(riffle.RecipeError, match="a folder that all nodes share"):
                Catalog(store, Cache(tmp_path / "empty", 1 << 20), lonely).find(recipe, "train")
