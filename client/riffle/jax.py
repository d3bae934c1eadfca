"""JAX: batches as global arrays, divided among the processes as a sharding says."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from riffle._adapters.extras import extra

with extra("riffle.jax", "jax"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

from riffle._batch.batch import Batch
from riffle._stream.arguments import whole_number
from riffle._stream.stream import Stream
from riffle._wire.errors import DataError, RecipeError
from riffle._wire.recipe import RecipeArgument

__all__ = ["DataLoader"]


class DataLoader:
    """Yields a dict of `jax.Array` for each step. One `for` loop runs to the end of the epoch.

    `transform` turns this process's Batch into a dict of NumPy arrays. `options` are those of the Stream.
    """

    def __init__(
        self,
        recipe: RecipeArgument,
        global_batch_size: int,
        sharding: NamedSharding,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sharding, NamedSharding):
            raise RecipeError(
                f"`sharding` is a {type(sharding).__name__}. Say which of the mesh's axes divide the batch, as in "
                'NamedSharding(mesh, PartitionSpec("data")).'
            )
        if options.setdefault("last", "pad") == "short":
            raise RecipeError('a global array needs as many rows from every process. Use last="pad" or "drop".')
        self._sharding, self._transform = sharding, transform or dict
        rank, self._ranks = _data_parallel_rank(self._sharding_of(1), global_batch_size)
        self.stream = Stream(recipe, global_batch_size // self._ranks, rank=rank, world_size=self._ranks, **options)

    def __iter__(self) -> Iterator[dict[str, jax.Array]]:
        return map(self._global_batch, self.stream)

    def __len__(self) -> int:
        return len(self.stream)

    def state_dict(self) -> dict[str, str]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state_dict)

    def _global_batch(self, batch: Batch) -> dict[str, jax.Array]:
        columns, valid = self._transform(batch), batch.valid
        if not isinstance(columns, Mapping):
            raise RecipeError(f"`transform` returned a {type(columns).__name__}. Return a dict of NumPy arrays.")
        if "valid" in columns:
            raise RecipeError('riffle.jax marks fillers in "valid", and a column has that name. Rename the column.')
        arrays = {"valid": valid}
        for name, values in columns.items():
            arrays[name] = _checked(name, values, len(valid))
            if name.endswith("loss_mask") and not valid.all():
                arrays[name] = (arrays[name].T * valid).T
        return {name: self._global_array(values) for name, values in arrays.items()}

    def _global_array(self, values: np.ndarray) -> jax.Array:
        """Given the global shape, JAX itself takes this process's part of any other axis that is sharded."""
        shape = (len(values) * self._ranks, *values.shape[1:])
        return jax.make_array_from_process_local_data(self._sharding_of(values.ndim), values, shape)

    def _sharding_of(self, axes: int) -> NamedSharding:
        return self._sharding.update(spec=PartitionSpec(*self._sharding.spec[:axes]))


def _data_parallel_rank(sharding: NamedSharding, rows: int) -> tuple[int, int]:
    """This process's rank, and the number of ranks. Processes whose devices hold the same rows are one rank."""
    whole_number("global_batch_size", rows, 1)
    try:
        sharding.shard_shape((rows,))
    except ValueError:
        raise RecipeError(
            f"global_batch_size is {rows}, which {sharding.spec} does not divide evenly on the mesh "
            f"{dict(sharding.mesh.shape)}. Make it a multiple of the devices along the batch's axes."
        ) from None
    first_rows: dict[int, set[int]] = {}
    for device, (part,) in sharding.devices_indices_map((rows,)).items():
        first_rows.setdefault(device.process_index, set()).add(part.start or 0)
    ranks = sorted({tuple(sorted(each)) for each in first_rows.values()})
    if len(set(map(len, ranks))) > 1 or sum(map(len, ranks)) > len(set().union(*ranks)):
        raise RecipeError(
            "under this sharding, processes hold unequal or partly overlapping parts of the batch. Arrange the mesh "
            "so that any two hold either the same rows, or as many different ones."
        )
    if jax.process_index() not in first_rows:
        raise RecipeError(
            "this process has no device in the mesh, and so gets no rows. Open the loader only where one has."
        )
    return ranks.index(tuple(sorted(first_rows[jax.process_index()]))), len(ranks)


def _checked(name: str, values: Any, rows: int) -> np.ndarray:
    is_numbers = isinstance(values, np.ndarray) and (values.dtype.kind in "biufc" or values.dtype.isbuiltin == 2)
    if not is_numbers or np.ma.is_masked(values) or values.shape[:1] != (rows,):
        raise DataError(
            f"column {name!r} is not a NumPy array of numbers with a row for each sample and no nulls, as JAX needs. "
            "Make it one in a `transform`, or leave it out with `columns`."
        )
    kind = jax.dtypes.canonicalize_dtype(values.dtype)
    if kind == values.dtype or kind.kind not in "iu":
        return np.asarray(values)
    narrow: np.ndarray = np.asarray(values, kind)
    if not np.array_equal(narrow, values):  # JAX would wrap them around without a word
        raise DataError(
            f"column {name!r} has numbers that do not fit the {kind} that JAX makes of them. Set jax_enable_x64, "
            "narrow them in a `transform`, or leave the column out with `columns`."
        )
    return narrow
