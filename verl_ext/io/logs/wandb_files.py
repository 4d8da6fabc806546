"""Reads the ``.wandb`` file that Weights & Biases keeps of each run, online or offline.

The records are parsed by W&B's own classes. Their frames, which are LevelDB's, are read here: wandb 0.32 has no Python
reader for them, and older releases lack the command that replaced it.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from verl_ext.errors import ExtError
from verl_ext.io.logs.metrics import Part, as_step

_MAGIC, _FILE_HEADER_BYTES, _BLOCK_BYTES = b":W&B", 7, 32768
_FRAME = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def read(path: Path) -> list[Part]:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    part = Part(path)
    with open(path, "rb") as file:
        if not _MAGIC.startswith(file.read(_FILE_HEADER_BYTES)[: len(_MAGIC)]):
            raise ExtError(f"{path} is not a run file of Weights & Biases.")
        for record in map(Record.FromString, _records(file, part.problems)):
            if record.HasField("run"):
                part.name = record.run.display_name or part.name
            elif record.HasField("history"):
                # Tables and media have nested keys.
                values = {_name(item): _value(item) for item in record.history.item if len(item.nested_key) < 2}
                step = as_step(values.get("_step", record.history.step.num))
                values = {name: each for name, each in values.items() if name[:1] != "_" and not isinstance(each, dict)}
                if step is not None:
                    part.add(step, values)
    return [part]


def _name(item: Any) -> str:
    return item.key or "".join(item.nested_key)


def _value(item: Any) -> Any:
    if item.value_json:
        return json.loads(item.value_json)
    # Newer releases have a field for each type.
    return next((value for field, value in item.ListFields() if field.name in ("integer", "number", "text")), None)


def _records(file: IO[bytes], problems: list[str]) -> Iterator[bytes]:
    pieces: list[bytes] = []
    start = file.tell()
    while True:
        if (room := -file.tell() % _BLOCK_BYTES) < _FRAME.size:
            file.read(room)
        header = file.read(_FRAME.size)
        if not header and not pieces:
            return
        checksum, length, kind = _FRAME.unpack(header.ljust(_FRAME.size, b"\0"))
        pieces.append(file.read(length))
        if zlib.crc32(bytes([kind]) + pieces[-1]) != checksum:
            problems.append(f"from byte {start:,} on it is cut short or damaged, and is left out")
            return
        if kind in (_WHOLE, _LAST):
            yield b"".join(pieces)
            pieces, start = [], file.tell()
