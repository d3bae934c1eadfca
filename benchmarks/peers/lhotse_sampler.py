"""Prints, as JSON, the durations in each batch of one epoch of Lhotse's sampler.

Its arguments are a Parquet file of durations, the budget in seconds and the number of buckets.
"""

import json
import sys

import pyarrow.parquet as pq
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler

if __name__ == "__main__":
    file, budget, buckets = sys.argv[1:]
    durations = pq.read_table(file)["duration"].to_pylist()
    cuts = CutSet.from_cuts(MonoCut(str(number), 0, duration, 0) for number, duration in enumerate(durations))
    sampler = DynamicBucketingSampler(cuts, max_duration=float(budget), num_buckets=int(buckets), shuffle=True)
    print(json.dumps([[cut.duration for cut in batch] for batch in sampler]))
