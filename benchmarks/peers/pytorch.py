"""What people write by hand around PyTorch's loaders."""

import numpy as np
import torch.utils.data

from benchmarks.peers.reading import forever, mapped_tokens, shards, worker_options
from benchmarks.workloads import ARRAYS, PACKED, SEED, SEQUENCE_LENGTH, WEIGHTS


class RandomOffsets(torch.utils.data.IterableDataset):
    """Batches cut at random offsets of the mapped files, blind to documents."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        random = np.random.default_rng([SEED, worker.id if worker else 0])
        sources = [mapped_tokens(self.data, source) for source in WEIGHTS]
        limits = np.array([len(source) - SEQUENCE_LENGTH for source in sources])
        while True:
            chosen = random.choice(len(sources), (1024, PACKED.batch_size), p=list(WEIGHTS.values()))
            for picks in np.stack([chosen, random.integers(limits[chosen])], axis=-1).tolist():
                cuts = [sources[source][start : start + SEQUENCE_LENGTH] for source, start in picks]
                yield {"input_ids": np.array(cuts, np.int64)}


class Hdf5Rows(torch.utils.data.Dataset):
    def __init__(self, data):
        import h5py

        self.rows, self.columns = [], {}
        for shard in shards(data):
            with h5py.File(shard) as file:
                self.rows += [(shard, row) for row in range(len(file["x"]))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        import h5py

        shard, row = self.rows[number]
        if shard not in self.columns:  # opened in the worker, since HDF5 handles must not cross a fork
            self.columns[shard] = h5py.File(shard)["x"]
        return {"x": self.columns[shard][row]}


def tokens(data, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    yield from StatefulDataLoader(RandomOffsets(data), batch_size=None, **worker_options(workers))


def arrays(data, workers):
    options = worker_options(workers)
    yield from forever(torch.utils.data.DataLoader(Hdf5Rows(data), ARRAYS.batch_size, True, drop_last=True, **options))
