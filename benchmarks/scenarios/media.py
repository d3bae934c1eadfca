"""Images that the server loads and decodes, and a folder of very many files."""

import io
import json
import os
import tarfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import riffle
from benchmarks.environment import peers_python
from benchmarks.measuring import Contender, measure, warm_page_cache
from benchmarks.processes import Failed, peak_gibibytes
from benchmarks.results import Figure, Run
from benchmarks.scenarios.s3 import DELAY_SECONDS, link_to
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, SEED, made_once
from tests.support.s3 import S3Server

WIDTH, HEIGHT, SIZE, BATCH_SIZE = 500, 375, 224, 64
PHOTOS, CLASSES, TARS = 4096, 16, 8
FILES, FOLDERS = 1_000_000, 1000


def _write_photos(folder: Path) -> None:
    """Crops of noise with the spectrum of photos. Like ImageNet's, the files have about 110 KB."""
    random, side = np.random.default_rng([SEED, 8]), 2048
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 0.01

    def noise(power: float) -> np.ndarray:
        values = np.fft.irfft2(np.fft.rfft2(random.normal(size=(side, side))) / frequencies**power)
        return values / values.std()

    scene = 128 + 45 * noise(1.2)[..., None] + 18 * np.dstack([noise(1.6) for _ in range(3)])
    whole, names = Image.fromarray(scene.clip(0, 255).astype(np.uint8)), []
    (folder / "tars").mkdir()
    with ExitStack() as stack:
        tars = [stack.enter_context(tarfile.open(folder / "tars" / f"{n}.tar", "w")) for n in range(TARS)]
        for number in range(PHOTOS):
            left, top, label = random.integers([side - WIDTH, side - HEIGHT, CLASSES]).tolist()
            names.append(f"{label:02}/{number:05}.jpg")
            (path := folder / "folders" / names[-1]).parent.mkdir(parents=True, exist_ok=True)
            whole.crop((left, top, left + WIDTH, top + HEIGHT)).save(path, quality=90)
            for suffix, content in {"cls": str(label).encode(), "jpg": path.read_bytes()}.items():
                (member := tarfile.TarInfo(f"{number:05}.{suffix}")).size = len(content)
                tars[number % TARS].addfile(member, io.BytesIO(content))
    (folder / "names.jsonl").write_text("".join(json.dumps({"file": name}) + "\n" for name in names))


def _write_many_files(folder: Path) -> None:
    """Their content is holes, which take no room."""
    for label in range(FOLDERS):
        (own := folder / f"n{label:08}").mkdir()
        for number in range(FILES // FOLDERS):
            with (own / f"n{label:08}_{number:05}.JPEG").open("wb") as file:
                file.truncate(100_000 + number)


def crops(server: str) -> Iterator[int]:
    with riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server) as stream:
        for batch in stream:
            tensors = batch.torch()
            assert tensors["image"].shape == (len(tensors["label"]), SIZE, SIZE, 3)
            yield len(tensors["label"])


def files(server: str) -> Iterator[int]:
    with riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server) as stream:
        for batch in stream:
            assert all(content.endswith(b"\xff\xd9") for content in batch["image"])
            yield len(batch["image"])


def random_crops(run: Run) -> Iterator[Figure]:
    """Each peer has a worker for each core."""
    warm_page_cache(data := made_once(run.work / "data" / "photos", _write_photos))
    recipe = {
        "sources": [{"path": str(data / "folders"), "columns": [{"image": "bytes"}, "label"]}],
        "decode": {"image": {"image": {"size": SIZE, "crop": "random", "flip": True}}},
        "epoch": "endless",
    }
    arguments = {"data": data, "workers": len(os.sched_getaffinity(0)), "batch_size": BATCH_SIZE, "size": SIZE}
    names = {"pytorch": "PyTorch with Pillow", "webdataset": "webdataset"}
    contenders = [
        Contender(f"benchmarks.peers.images:{key}", arguments, python=peers_python(run.work)) for key in names
    ]
    ours, *peers = measure([Contender(f"{__name__}:crops", {}, setup=Setup(recipe)), *contenders], run.timing)
    name, rows = (
        f"JPEGs of {WIDTH} by {HEIGHT} to random crops of {SIZE}",
        list(zip(names.values(), peers, strict=True)),
    )
    detail = "; ".join(
        f"{who} {each.rate:,.0f} a second at {each.cpu_cost:,.0f} µs of CPU each"
        for who, each in [("Riffle", ours), *rows]
    )
    yield Figure(
        f"{name}: rate over the faster peer's", ours.rate / max(p.rate for p in peers), "at least", 1.3, detail
    )
    own, least = median(ours.loop_cpu_costs), min(median(peer.loop_cpu_costs) for peer in peers)
    detail = f"{own:,.0f} and {least:,.0f} µs for an image"
    yield Figure(f"{name}: CPU of the loop and its workers, over the lower peer's", own / least, "under", 0.1, detail)


def load_from_s3(run: Run) -> Iterator[Figure]:
    """Without `decode`, which would hide the wait. The link with no delay passes through the proxy too."""
    data = made_once(run.work / "data" / "photos", _write_photos)

    def served(delay: float) -> Contender:
        storage = store.options | {"endpoint_url": link_to(store, stack, delay)}
        source = {"path": str(data / "names.jsonl"), "load": {"image": "file"}, "load_root": url, "storage": storage}
        return Contender(f"{__name__}:files", {}, setup=Setup({"sources": [source], "epoch": "endless"}))

    with S3Server() as store, ExitStack() as stack:
        url = store.upload(data / "folders")
        near, far = measure([served(0), served(DELAY_SECONDS)], run.timing)
    name = f"`load` from S3, {DELAY_SECONDS * 1000:.0f} ms added: rate over that with none added"
    yield Figure(name, far.rate / near.rate, "at least", 0.7, f"{far.rate:,.0f} and {near.rate:,.0f} files a second")


def million_files(run: Run) -> Iterator[Figure]:
    setup = Setup({"sources": [str(made_once(run.work / "data" / "million-files", _write_many_files))]}, flags=())
    with serve(setup) as server, server.program.watched(0.05) as history:
        start = time.monotonic()
        with riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server.address) as stream:
            if stream.sources[0].rows != FILES:
                raise Failed(f"the source has {stream.sources[0].rows:,} rows")
            detail = f"{time.monotonic() - start:.0f} s"
    yield Figure(
        f"a folder of {FILES:,} files: server memory to open it, GiB", peak_gibibytes(history), "under", 1, detail
    )
