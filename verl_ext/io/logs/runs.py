"""Finds the logs that a path names, and tells separate runs from the restarts of one."""

import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from verl_ext.errors import ExtError
from verl_ext.io.files import explaining_errors, local_files, natural_order, uncompressed
from verl_ext.io.logs import console, event_files, file_logger, wandb_csv, wandb_files
from verl_ext.io.logs.metrics import Metrics, Part
from verl_ext.io.logs.restarts import Run, rejoin

SEED = re.compile(r"[-_.]?seed[-_=]?\d+", re.IGNORECASE)
_COUNTER = re.compile(r"part|restart|resumed?|[-_.\s\d()]", re.IGNORECASE)
_LAUNCHERS_PART = re.compile(r"part-\d+")


class _Kind(NamedTuple):
    title: str
    names: str
    """A pattern for its files' names."""
    read: Callable[[Path], list[Part]]
    is_log: Callable[[Path], bool] = lambda path: True


_FILE = _Kind("verl's file logger", r".*\.(jsonl|ndjson|json)", file_logger.read, file_logger.is_log)
_EVENTS = _Kind("TensorBoard", r".*tfevents.*", event_files.read)
_CONSOLE = _Kind("the console", r".*\.(out|log|txt|err)|log|stdout", console.read, console.is_log)
_WANDB = _Kind("Weights & Biases", r".*\.wandb", wandb_files.read)
_TABLES = _Kind("CSV exports", r".*\.(csv|tsv)", wandb_csv.read, wandb_csv.is_log)
_KINDS = (_FILE, _WANDB, _EVENTS, _CONSOLE, _TABLES)
"""In the order of preference, for a folder that has several."""


def find_runs(path: Path, notes: list[str]) -> list[Run]:
    """The runs in a file or below a folder. ``notes`` gets whatever was left out."""
    kind, parts = _read_folder(path, notes) if path.is_dir() else _read_file(path)
    runs: dict[object, Run] = {}
    for index, part in enumerate(parts):
        notes += part.notes()
        if part.records:
            is_one_job = kind is _EVENTS or _LAUNCHERS_PART.fullmatch(_stem(part.path))
            run = Run(_name(part, path, kind), _family(part, kind))
            runs.setdefault(part.path.parent if is_one_job else index, run).extend([part])
    return rejoin(list(runs.values()), lambda run: run.family)


def read_metrics(path: Path, notes: list[str] | None = None) -> Metrics:
    """One run, from a log, or from a folder that holds one log for each restart."""
    runs = find_runs(path, [] if notes is None else notes)
    if len(runs) > 1:
        raise ExtError(f"{path} holds {len(runs)} runs: {', '.join(run.name for run in runs)}. Name one of them.")
    return runs[0].metrics if runs else {}


def _read_file(path: Path) -> tuple[_Kind, list[Part]]:
    with explaining_errors(path):
        kind = _kind_by_name(path) or _CONSOLE
        if kind is _CONSOLE and file_logger.is_log(path):
            kind = _FILE
        return kind, kind.read(path)


def _read_folder(folder: Path, notes: list[str]) -> tuple[_Kind, list[Part]]:
    """Only one kind is read, because a run that has several loggers would otherwise count as several seeds."""
    # W&B's latest-run is a link to another of its folders.
    files = [each for each in local_files(str(folder)) if "latest-run" not in each.relative_to(folder).parts]
    found: dict[_Kind, list[Path]] = {kind: [] for kind in _KINDS}
    for path in filter(Path.is_file, files):
        with explaining_errors(path):
            if (kind := _kind_by_name(path)) and kind.is_log(path):
                found[kind].append(path)
    for kind in _KINDS:
        parts = [part for path in sorted(found.pop(kind), key=natural_order) for part in _read(kind, path)]
        if any(part.records for part in parts):
            if others := [other.title for other, paths in found.items() if paths]:
                notes.append(f"{folder}: read the logs of {kind.title}, and not those of {' or '.join(others)}.")
            return kind, wandb_csv.merge(parts) if kind is _TABLES else parts
    return _FILE, []


def _read(kind: _Kind, path: Path) -> list[Part]:
    with explaining_errors(path):
        return kind.read(path)


def _kind_by_name(path: Path) -> _Kind | None:
    return next((kind for kind in _KINDS if re.fullmatch(kind.names, uncompressed(path).name.lower())), None)


def _stem(path: Path) -> str:
    return uncompressed(path).stem


def _place(path: Path, kind: _Kind) -> Path:
    """Without the suffix, and without a file's name that says nothing of the run."""
    stem = _stem(path)
    is_nameless = kind is _EVENTS or stem in ("metrics", "log") or _LAUNCHERS_PART.fullmatch(stem)
    return path.parent if is_nameless else path.parent / stem


def _family(part: Part, kind: _Kind) -> Hashable:
    """What the logs of one run have in common: a name, or a place but for a counter, such as a job's number."""
    place = _place(part.path.absolute(), kind)
    return part.name or (place.parent, *SEED.findall(place.name), _COUNTER.sub("", place.name))


def _name(part: Part, root: Path, kind: _Kind) -> str:
    if part.name or not root.is_dir():
        return part.name or ""
    return "/".join(_place(part.path.relative_to(root), kind).parts)
