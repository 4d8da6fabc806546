"""Reads TensorBoard's event files, with TensorBoard's own loader."""

from pathlib import Path

from verl_ext.io.logs.metrics import Part

_FRAME_BYTES = 16


def read(path: Path) -> list[Part]:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    unread = path.stat().st_size
    records: list[tuple[int, dict[str, object]]] = []
    for raw in RawEventFileLoader(str(path.absolute())).Load():
        unread -= len(raw) + _FRAME_BYTES
        event = Event.FromString(raw)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                number = make_ndarray(value.tensor).item()
            else:
                continue
            if not records or records[-1][0] != event.step:
                records.append((event.step, {}))
            records[-1][1][value.tag] = number
    part = Part(path)
    for record in records:
        part.add(*record)
    if unread > 0:  # the loader stops in silence at a bad checksum
        part.problems.append(f"its last {unread:,} bytes are cut short or damaged, and are left out")
    return [part]
