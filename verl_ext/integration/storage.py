"""Reads and writes rollout rows in TransferQueue, a few columns at a time."""

import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transfer_queue as tq
from tensordict import NonTensorData, NonTensorStack, TensorDict
from verl.trainer.ppo.padding_utils import construct_minimal_padding_template
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

PARTITION = "train"
_READ_ROWS = 256
_FIELDS_ADDED_BY_A_STEP = (
    "advantages",
    "entropy",
    "old_log_probs",
    "ref_log_prob",
    "returns",
    "rollout_is_weights",
    "token_level_rewards",
    "values",
)


def split_key(key: str) -> tuple[str, int, int]:
    """A row's key holds its prompt's uid, its episode's number, and the number of its output."""
    uid, session, output = key.rsplit("_", 2)
    return uid, int(session), int(output)


def to_rows(data: TensorDict) -> list[dict[str, Any]]:
    columns = {
        name: column.tolist() if isinstance(column, NonTensorData | NonTensorStack) else column.unbind()
        for name, column in data.items()
    }
    return [{name: column[row] for name, column in columns.items()} for row in range(len(data))]


def read(keys: Sequence[str], fields: list[str]) -> Iterator[dict[str, Any]]:
    """Each row's ``fields``, in order, with few rows in memory at once."""
    for start in range(0, len(keys), _READ_ROWS):
        chunk = list(keys[start : start + _READ_ROWS])
        data = tq.kv_batch_get(keys=chunk, partition_id=PARTITION, select_fields=fields)
        yield from to_rows(data) if data.keys() else [{} for _ in chunk]


def describe(keys: Sequence[str]) -> Any:
    """Metadata of the rows that exist: their ``size``, and the ``field_names`` that all of them have."""
    return tq.get_client().kv_retrieve_meta(keys=list(keys), partition_id=PARTITION, create=False)


def tensor_bytes(keys: Sequence[str]) -> list[int]:
    if not keys:
        return []
    sizes = [0] * len(keys)
    for schema in describe(keys).field_schema.values():
        if schema["dtype"] is not None:
            for row, shape in enumerate(schema.get("per_sample_shapes") or [schema["shape"]] * len(keys)):
                sizes[row] += math.prod(shape) * schema["dtype"].itemsize
    for row, fields in enumerate(read(keys, ["multi_modal_inputs"])):  # inside a dict, unseen by the metadata
        sizes[row] += sum(getattr(value, "nbytes", 0) for value in fields.get("multi_modal_inputs", {}).values())
    return sizes


def tags_by_key() -> dict[str, dict[str, Any]]:
    return (tq.kv_list(PARTITION) or {}).get(PARTITION, {})


def clear(keys: Iterable[str]) -> None:
    if keys := list(keys):  # TransferQueue raises on an empty list
        tq.kv_clear(keys=keys, partition_id=PARTITION)


def put_padding(count: int, like: str, eos_token_id: int) -> list[str]:
    """Store ``count`` rows without loss. They need every field of row ``like``, or it vanishes from the batch."""
    if not count:
        return []
    (source,) = to_rows(tq.kv_batch_get(keys=[like], partition_id=PARTITION))
    row, tag = construct_minimal_padding_template(source, {}, eos_token_id)
    for name in row.keys() & _FIELDS_ADDED_BY_A_STEP:
        row[name] = row[name].new_zeros(len(row["responses"]))
    for name in ("response_mask", "loss_mask"):
        row[name] = row[name].to(source[name].dtype)
    row["uid"] = _padding_uid()
    keys = [f"{row['uid']}_{index}_0" for index in range(count)]
    tq.kv_batch_put(keys, PARTITION, fields=list_of_dict_to_tensordict([row] * count), tags=[tag] * count)
    return keys


def put_placeholder() -> str:
    key = f"{_padding_uid()}_0_0"
    tq.kv_put(key, PARTITION, tag={"is_padding": True})
    return key


def zero_scores(keys: Sequence[str]) -> None:
    zeros = [torch.zeros_like(row["rm_scores"]) for row in read(keys, ["rm_scores"])]
    fields = TensorDict({"rm_scores": torch.nested.as_nested_tensor(zeros, layout=torch.jagged)}, batch_size=len(keys))
    tq.kv_batch_put(list(keys), PARTITION, fields=fields)


def _padding_uid() -> str:
    return f"pad{uuid.uuid4().hex}"
