"""Measurements beyond the comparison of rates. A scenario is a function that takes the `Run` and yields `Figure`s.

To add one, write it and name it here. `servers.serve` starts a server, whose `program` tells its memory, CPU time and
bytes read; `measuring.measure` takes rates in interleaved rounds; `corpora` keeps data between runs.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    function: str  # imported only when it runs
    needs_peers: bool = False
    by_default: bool = True


SCENARIOS = {
    "s3": Scenario("benchmarks.scenarios.s3:slow_store", needs_peers=True),
    "resume": Scenario("benchmarks.scenarios.starting:far_resume"),
    "cold-start": Scenario("benchmarks.scenarios.starting:cold_start", needs_peers=True),
    "lazy": Scenario("benchmarks.scenarios.lazy:raw_text", needs_peers=True),
    "lazy-large": Scenario("benchmarks.scenarios.lazy:large_files", needs_peers=True),
    "consumers": Scenario("benchmarks.scenarios.scaling:many_consumers"),
    "more-data": Scenario("benchmarks.scenarios.scaling:ten_times_the_data"),
    "one-read": Scenario("benchmarks.scenarios.scaling:one_read_for_all_ranks"),
    "shuffle": Scenario("benchmarks.scenarios.quality:shuffle"),
    "padding": Scenario("benchmarks.scenarios.quality:padding"),
    "chat": Scenario("benchmarks.scenarios.chat:conversations"),
    "members": Scenario("benchmarks.scenarios.partitions:proportional_members"),
    "classes": Scenario("benchmarks.scenarios.partitions:balanced_classes"),
    "buckets": Scenario("benchmarks.scenarios.partitions:buckets", needs_peers=True),
    "images": Scenario("benchmarks.scenarios.media:random_crops", needs_peers=True),
    "load-s3": Scenario("benchmarks.scenarios.media:load_from_s3"),
    "many-files": Scenario("benchmarks.scenarios.media:million_files"),
    "order": Scenario("benchmarks.scenarios.order:order_alone"),
    "sources": Scenario("benchmarks.scenarios.order:many_sources"),
    "each-once": Scenario("benchmarks.scenarios.order:each_once"),
    "trillion": Scenario("benchmarks.scenarios.sizes:trillion_tokens"),
    "seen": Scenario("benchmarks.scenarios.editing:seen_of_a_trillion"),
    "ban": Scenario("benchmarks.scenarios.editing:large_ban"),
    "reweight": Scenario("benchmarks.scenarios.editing:reweight_at_every_step"),
    "huge-rows": Scenario("benchmarks.scenarios.sizes:huge_rows"),
    "long-row": Scenario("benchmarks.scenarios.isolation:long_row"),
    "many-shards": Scenario("benchmarks.scenarios.sizes:many_shards"),
    "training-loop": Scenario("benchmarks.scenarios.training:waiting_for_tensors"),
    "replicas": Scenario("benchmarks.scenarios.s3:replicas"),
    "costs": Scenario("benchmarks.scenarios.costs:costs"),
    "endurance": Scenario("benchmarks.scenarios.endurance:endurance", by_default=False),
    "many-ranks": Scenario("benchmarks.scenarios.many_ranks:many_ranks", by_default=False),
    "learning": Scenario("benchmarks.scenarios.learning:loss_by_window", by_default=False),
    "release": Scenario("benchmarks.scenarios.release:workloads", by_default=False),
    "release-tcp": Scenario("benchmarks.scenarios.release:over_tcp", by_default=False),
    "release-windows": Scenario("benchmarks.scenarios.release:small_windows", by_default=False),
    "release-spans": Scenario("benchmarks.scenarios.release:spans", by_default=False),
    "release-shards": Scenario("benchmarks.scenarios.release:second_start", by_default=False),
    "release-s3": Scenario("benchmarks.scenarios.release:slow_store", by_default=False),
    "megatron-agreement": Scenario("benchmarks.megatron_agreement:scenario", needs_peers=True),
}
