"""A snapshot of TransferQueue that holds only some rows' data."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import transfer_queue as tq
from transfer_queue import interface


def save_rows(folder: Path, keys_by_partition: Mapping[str, Sequence[str]]) -> None:
    """verl saves before it deletes a step's rows. They stay in the snapshot's index, and a resume clears them."""
    wanted = {
        index
        for partition, keys in keys_by_partition.items()
        if keys
        for index in tq.get_client().kv_retrieve_meta(list(keys), partition, create=False).global_indexes
    }
    units = (interface._TQ_STORAGE or {}).get("SimpleStorage", {}).values()
    _limit_saves(units, wanted)
    try:
        tq.save_checkpoint(folder)
    finally:
        _limit_saves(units, None)


def _limit_saves(units: Iterable[Any], wanted: set[int] | None) -> None:
    def in_unit(unit: Any) -> None:  # local, so that it travels by value, and the unit imports nothing
        data = unit.storage_data
        vars(data).pop("save_checkpoint", None)
        if wanted is not None:
            part = copy.copy(data)
            part._active_keys = data._active_keys & wanted
            part.field_data = {
                field: {index: values[index] for index in wanted & values.keys()}
                for field, values in list(data.field_data.items())
            }
            data.save_checkpoint = part.save_checkpoint

    ray.get([unit.__ray_call__.remote(in_unit) for unit in units])
