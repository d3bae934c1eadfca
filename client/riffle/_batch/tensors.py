"""Turns a batch's arrays into PyTorch tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from riffle._batch.batch import Batch
from riffle._wire.errors import DataError


def as_tensors(columns: Mapping[str, Any], device: Any) -> dict[str, Any]:
    return {
        name: _tensor(name, values, device) if isinstance(values, np.ndarray) else values
        for name, values in columns.items()
    }


def pinned(item: Any) -> Any:
    """`item` in pinned memory. A Batch stays one, where PyTorch would make a dict of it."""
    if not isinstance(item, Batch):
        return pin_memory(item)
    for name, values in item.items():
        if type(values) is np.ndarray:
            item._converted[name] = torch.from_numpy(values).pin_memory().numpy()
    return item


def _tensor(name: str, values: np.ndarray, device: Any) -> torch.Tensor:
    if isinstance(values, np.ma.MaskedArray):
        raise DataError(
            f"column {name!r} has nulls, which a tensor cannot hold. Fill them, as in "
            f"torch.from_numpy(batch[{name!r}].filled(0)), or leave the column out with `columns`."
        )
    tensor = torch.from_numpy(values)
    return tensor if device is None or device == "cpu" else tensor.to(device)
