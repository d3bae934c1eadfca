"""The promises hold under `load` and `decode`, and each position has the crop that a slow reference gives."""

import math
import random

import numpy as np
import pytest
from PIL import Image

from riffle import Stream
from tests.cases.streams import write, write_jsonl
from tests.media.data import coordinates, image_file
from tests.promises import checkers, reference
from tests.promises.shapes import Job
from tests.promises.test_streams import last_checkpoint

pytestmark = pytest.mark.usefixtures("private_server")

SIZE = 8


def reference_crop(path, seed):
    image, draws = Image.open(path), random.Random(seed)
    is_flipped, side = draws.random() < 0.5, min(image.size)
    left, top, width, height = (image.width - side) // 2, (image.height - side) // 2, side, side
    for _ in range(10):
        area = image.width * image.height * draws.uniform(0.08, 1)
        ratio = math.exp(draws.uniform(math.log(3 / 4), math.log(4 / 3)))
        if round(math.sqrt(area * ratio)) <= image.width and round(math.sqrt(area / ratio)) <= image.height:
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            left, top = int(draws.uniform(0, image.width - width + 1)), int(draws.uniform(0, image.height - height + 1))
            break
    crop = np.asarray(image.crop((left, top, left + width, top + height)).resize((SIZE, SIZE), Image.BILINEAR), int)
    return crop[:, ::-1] if is_flipped else crop


def run(folder, recipe, job, steps, resume=None):
    def row_in_image(batch):
        columns = zip(batch.source, batch["file"], batch.seed.tolist(), batch["image"], strict=True)
        for source, file, seed, image in columns:
            assert np.abs(image - reference_crop(folder / source / file, seed)).max() <= 1
        return batch["image"][:, 0, 0, 2].tolist()

    loops = []
    for rank in range(job.world_size):
        with Stream(recipe, job.batch_size, rank=rank, world_size=job.world_size, resume=resume) as stream:
            for index in range(job.workers):
                with stream.for_worker(index, job.workers) as worker:
                    batches = checkers.take(worker, steps // job.workers)
                    loops.append(checkers.record(batches, rank, job.world_size, index, row_in_image))
    return loops


@pytest.mark.parametrize("seed", range(2))
def test_decoded_samples_keep_the_promises_across_a_resume(tmp_path, seed):
    rng, entries = random.Random(seed), []
    sizes, weights = {"a": rng.randint(20, 40), "b": rng.randint(5, 20)}, {"a": 3, "b": 1}
    for name, size in sizes.items():
        for row in range(size):
            write(tmp_path / name / f"{row}.png", image_file(coordinates(row, rng.randint(9, 90), rng.randint(9, 90))))
        path = write_jsonl(tmp_path / name / "m.jsonl", [{"file": f"{row}.png"} for row in range(size)])
        entries.append({"name": name, "path": str(path), "weight": weights[name], "load": {"image": "file"}})
    decode = {"image": {"image": {"size": SIZE, "crop": "random", "flip": True}}}
    recipe = {"sources": entries, "decode": decode, "seed": seed, "epoch": "endless"}
    mix = reference.Mix([reference.Source(name, [size]) for name, size in sizes.items()], seed, [3, 1], "endless")
    order = reference.first_samples(mix, 300)

    before = run(tmp_path, recipe, Job(2, 6, workers=2), 10)
    changed = recipe | {"on_bad_sample": "filler"}  # it needs no `accept_changes`
    after = run(tmp_path, changed, Job(3, 5), 8, last_checkpoint(before))
    same = run(tmp_path, recipe, Job(2, 6), 4, last_checkpoint(before))

    samples = checkers.merged(before + after)
    checkers.check_one_order(before, order)
    checkers.check_exact_resume(same[:1], checkers.Loop(0, 2, run(tmp_path, recipe, Job(2, 6), 14)[0].batches[10:]))
    checkers.check_elastic([before, after], order)
    checkers.check_once_per_pass(samples, sizes)
    checkers.check_true_shares([sample.source for sample in samples], weights)
    checkers.check_equal_steps(before, 10)
    checkers.check_independent_consumers(before)
