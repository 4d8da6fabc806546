"""How verl names its rows, and a batch as a list of them. Both the driver and the workers need these."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict


def split_key(key: str) -> tuple[str, int, int]:
    """A row's key holds its prompt's uid, its episode's number, and the number of its output."""
    uid, session, output = key.rsplit("_", 2)
    return uid, int(session), int(output)


def episode_name(uid: str, session: int) -> str:
    """Workers see these two columns of a row, and not its key."""
    return f"{uid}_{session}"


def to_rows(data: TensorDict) -> list[dict[str, Any]]:
    columns = {name: _cells(column) for name, column in data.items()}
    return [{name: column[row] for name, column in columns.items()} for row in range(len(data))]


def _cells(column: Any) -> Sequence[Any]:
    if isinstance(column, NonTensorData | NonTensorStack):
        return column.tolist()
    if column.is_nested and column.layout == torch.jagged and column.dim() == 2 and column.lengths() is None:
        return column.values().split(column.offsets().diff().tolist())  # several times quicker than unbind
    return column.unbind()
