"""Seeded random recipes and jobs, each with what the reference needs to know of it."""

from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import islice

from tests.promises import reference
from tests.promises.checkers import Loop, Received, Sample

MIXES = ("proportional", "weights", "equal", "round_robin", "temperature", "unimax")
EPOCHS = (None, "number", "endless", "first_exhausted", "all_exhausted", "each_once")


@dataclass(frozen=True)
class Job:
    """The arguments of a run's streams."""

    world_size: int = 1
    batch_size: int | dict = 1
    workers: int = 1
    last: str = "short"
    single_source: bool = False

    def global_batch(self, mix):
        if isinstance(self.batch_size, dict):
            return [self.world_size * self.batch_size[source.name] for source in mix.sources]
        size = self.world_size * self.batch_size
        return [size] * len(mix.sources) if self.single_source else size


def random_job(rng, mix, single_source=None):
    single_source = rng.random() < 0.35 if single_source is None else single_source
    by_source = {source.name: rng.randint(1, 4) for source in mix.sources}
    batch_size = by_source if single_source and rng.random() < 0.6 else rng.randint(1, 5)
    last = rng.choice(["short", "pad"] if mix.evaluation else ["short", "pad", "drop"])
    return Job(rng.choice([1, 1, 2, 3, 5]), batch_size, rng.choice([1, 1, 2, 3]), last, single_source)


def random_recipe(rng, pairs, rule=None, epoch="any", schedule=True):
    """Mixes (entry, reference source) pairs. Returns the recipe and the reference's Mix."""
    entries, sources = [dict(entry) for entry, _ in pairs], [source for _, source in pairs]
    sizes, rule = [source.size for source in sources], rule or rng.choice(MIXES)
    inner = [[Fraction(1)] for _ in entries]  # for each member of the top list, the shares of its sources
    if len(entries) > 2 and rng.random() < 0.35:
        setting, shares = _random_mix(
            rng, rng.choice(["proportional", "weights", "temperature"]), entries[:2], sizes[:2]
        )
        entries[:2], inner[:2], sizes[:2] = (
            [{"name": "g", "sources": entries[:2], **setting}],
            [shares],
            [sum(sizes[:2])],
        )
        sources[:2] = [reference.Source(f"g/{each.name}", each.blocks, each.window) for each in sources[:2]]

    def weights(rule, shares):
        flat = [share * part for share, parts in zip(shares, inner, strict=True) for part in parts]
        turns = [turn for turn, parts in enumerate(inner) for _ in parts]
        return reference.Turns(flat, turns) if rule == "round_robin" else flat

    setting, shares = _random_mix(rng, rule, entries, sizes)
    mix = reference.Mix(sources, rng.randrange(1000), weights(rule, shares))
    recipe = {"seed": mix.seed, "sources": entries, **setting}
    epoch = rng.choice(EPOCHS) if epoch == "any" else epoch
    if epoch:
        recipe["epoch"] = mix.epoch = rng.randint(5, 90) if epoch == "number" else epoch
    for at in sorted(rng.sample(range(120), rng.choice([0, 0, 1, 3]) * schedule)):
        later, copies = rng.choice(MIXES), [dict(entry) for entry in entries]
        setting, shares = _random_mix(rng, later, copies, sizes)
        setting = setting or {"weights": {entry["name"]: entry["weight"] for entry in copies if entry["weight"]}}
        recipe.setdefault("schedule", []).append({"at": at, **setting})
        mix.schedule[at] = weights(later, shares)
    return recipe, mix


def _random_mix(rng, rule, entries, sizes):
    if rule == "weights":
        rates = [rng.choice([0, 1, 2, 3, 7]) for _ in entries]
        rates[rng.randrange(len(rates))] += 1
        for entry, rate in zip(entries, rates, strict=True):
            entry["weight"] = rate
        return {}, [Fraction(rate, sum(rates)) for rate in rates]
    if rule == "temperature":
        rule = {"temperature": rng.choice([2, 3, 5]), "cap": rng.choice([12, 1000])}
    elif rule == "unimax":
        rule = {"unimax": {"budget": rng.randint(sum(sizes), 2 * sum(sizes)), "max_passes": 2}}
    return {"mix": rule}, planned_shares(rule, sizes)


def planned_shares(rule, sizes):
    """The formulas of the manual, worked out in another way than the server's."""
    if rule == "proportional":
        rates = sizes
    elif rule in ("equal", "round_robin"):
        rates = [1] * len(sizes)
    elif "unimax" in rule:  # the level at which the budget, poured over the sources' limits, comes to rest
        limits, budget = [size * rule["unimax"]["max_passes"] for size in sizes], rule["unimax"]["budget"]
        level = max(Fraction(budget - sum(sorted(limits)[:n]), len(limits) - n) for n in range(len(limits)))
        rates = [min(limit, level) for limit in limits]
    else:
        with localcontext(prec=60):
            rates = [(Decimal(min(size, rule.get("cap", size))).ln() / rule["temperature"]).exp() for size in sizes]
    return [Fraction(rate) / sum(map(Fraction, rates)) for rate in rates]


def expected_loops(mix, job, steps):
    """What each rank should receive, with no checkpoints. Raises ValueError if last="drop" cannot work."""
    if job.single_source and job.last == "drop":
        _check_room(mix, job.global_batch(mix))
    loops = [Loop(rank, job.world_size) for rank in range(job.world_size)]
    found = list(islice(reference.steps(mix, job.global_batch(mix), job.last == "drop"), steps + 1))
    for number, step in enumerate(found[:steps]):
        if mix.evaluation and step.epoch:
            break
        for loop in loops:
            own, fillers = reference.rank_part(step, loop.rank, job.world_size, job.last == "pad")
            loop.batches.append(
                Received(number, step.epoch, [*map(Sample._make, own)], [*map(Sample._make, fillers)], "")
            )
    return loops


def _check_room(mix, widths):
    epoch = mix.epoch or sum(mix.sizes)
    for weights in [*mix.schedule.values(), *([] if 0 in mix.schedule else [mix.weights or mix.sizes])]:
        weights = weights.weights if isinstance(weights, reference.Turns) else weights
        proportional = epoch == sum(mix.sizes) and reference.integer_weights(weights, mix.sizes) == mix.sizes
        for weight, size, width in zip(weights, mix.sizes, widths, strict=True):
            room = size if proportional or epoch == "each_once" else epoch
            if weight and isinstance(room, int) and room < width:
                raise ValueError("an epoch is shorter than a step")


def without_checkpoints(loop):
    return [batch._replace(checkpoint="") for batch in loop.batches]
