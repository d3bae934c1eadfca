"""Random crops of JPEGs as people make them in a loader's workers.

torchvision clashes with the pinned PyTorch, so `augment` makes the calls of Pillow that its RandomResizedCrop and
RandomHorizontalFlip make. Images stay uint8 with their channels last, which spares the peers a conversion.
"""

import io
import math
import random
from pathlib import Path

import numpy as np
import torch.utils.data
from PIL import Image

from benchmarks.peers.reading import forever, shards, worker_options


def augment(file, size):
    image = Image.open(file).convert("RGB")
    for _ in range(10):
        area, ratio = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= image.width and height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


class ClassFolders(torch.utils.data.Dataset):
    def __init__(self, folder, size):
        self.files = [(file, label) for label, each in enumerate(shards(folder)) for file in shards(each)]
        self.size = size

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        file, label = self.files[number]
        return augment(file, self.size), label


def _touched(batches, size):
    for images, labels in batches:
        assert images.shape == (len(labels), size, size, 3) and images.dtype == torch.uint8
        yield len(labels)


def pytorch(data, workers, batch_size, size):
    # Many passes in one epoch, so that the workers do not idle at the end of each short pass.
    dataset = ClassFolders(Path(data, "folders"), size)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=100 * len(dataset))
    loader = torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, **worker_options(workers))
    yield from _touched(forever(loader), size)


def webdataset(data, workers, batch_size, size):
    import webdataset as wds

    samples = wds.WebDataset(shards(Path(data, "tars")), resampled=True, shardshuffle=False).shuffle(1000)
    pairs = samples.map(lambda sample: (augment(io.BytesIO(sample["jpg"]), size), int(sample["cls"])))
    loader = torch.utils.data.DataLoader(pairs.batched(batch_size), batch_size=None, **worker_options(workers))
    yield from _touched(loader, size)
