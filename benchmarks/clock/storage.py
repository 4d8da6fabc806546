"""Where rows are kept: in TransferQueue itself, on Ray, or in this process, which is many times quicker."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import NonTensorStack, TensorDict
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from clock.agents import PutRows
from verl_ext.plugin.rows import to_rows
from verl_ext.plugin.transfer import PARTITION

Row = dict[str, Any]


@contextmanager
def on_ray(config: DictConfig) -> Iterator[PutRows]:
    tq.init(config.transfer_queue)
    yield lambda keys, rows, tags: tq.kv_batch_put(keys, PARTITION, list_of_dict_to_tensordict(rows), tags)
    if keys := list(tq.kv_list().get(PARTITION, ())):
        tq.kv_clear(keys, PARTITION)


@contextmanager
def in_memory(config: DictConfig) -> Iterator[PutRows]:
    store = _Store()
    calls = {name: getattr(store, name) for name in ("kv_put", "kv_batch_put", "kv_batch_get", "kv_list", "kv_clear")}
    with mock.patch.multiple(tq, get_client=lambda: store, **calls):
        yield store.put_rows


class _Selection:
    """Some rows, and the fields that all of them have."""

    def __init__(self, rows: list[Row], names: Sequence[str] | None = None) -> None:
        self.rows, self.size = rows, len(rows)
        shared = set(rows[0]).intersection(*rows) if rows else set()
        self.field_names = sorted(shared if names is None else shared.intersection(names))

    def select_fields(self, names: Sequence[str]) -> "_Selection":
        return _Selection(self.rows, names)

    def select_samples(self, places: Sequence[int]) -> "_Selection":
        return _Selection([self.rows[place] for place in places], self.field_names)

    @property
    def field_schema(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"dtype": self.rows[0][name].dtype, "per_sample_shapes": [row[name].shape for row in self.rows]}
            for name in self.field_names
            if isinstance(self.rows[0][name], torch.Tensor)
        }


class _Store:
    """The calls that verl's driver and the plugin make of TransferQueue and its client, for one partition."""

    storage_manager = None

    def __init__(self) -> None:
        self._rows: dict[str, Row] = defaultdict(dict)
        self._tags: dict[str, dict] = defaultdict(dict)

    def put_rows(self, keys: list[str], rows: list[Row] | None, tags: list[dict] | None) -> None:
        for key, row, tag in zip(keys, rows or [{}] * len(keys), tags or [{}] * len(keys), strict=True):
            self._rows[key].update(row)
            self._tags[key].update(tag)

    def kv_batch_put(
        self, keys: list[str], partition_id: str, fields: TensorDict | None = None, tags: list[dict] | None = None
    ) -> KVBatchMeta:
        self.put_rows(keys, None if fields is None else to_rows(fields), tags)
        names = self.kv_retrieve_meta(keys).field_names
        return KVBatchMeta(keys, [self._tags[key] for key in keys], partition_id, names)

    def kv_put(self, key: str, partition_id: str, tag: dict) -> None:
        self.put_rows([key], None, [tag])

    def kv_batch_get(self, keys: list[str], partition_id: str, select_fields: list[str] | None = None) -> TensorDict:
        return self.get_data(_Selection([self._rows[key] for key in keys], select_fields))

    def kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, dict]]:
        return {PARTITION: dict(self._tags)}

    def kv_clear(self, keys: list[str], partition_id: str) -> None:
        for key in keys:
            del self._rows[key], self._tags[key]

    def kv_retrieve_meta(self, keys: list[str], **unused: Any) -> _Selection:
        return _Selection([self._rows[key] for key in keys if key in self._rows])

    def get_data(self, selection: _Selection) -> TensorDict:
        columns = {name: _column([row[name] for row in selection.rows]) for name in selection.field_names}
        return TensorDict(columns, selection.size)


def _column(cells: list[Any]) -> Any:
    if not isinstance(cells[0], torch.Tensor):
        return NonTensorStack(*cells)
    lengths = [each.shape[0] for each in cells]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(cells), offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
