"""The plugin's files in a checkpoint: written whole or not at all, and checked before use."""

import hashlib
import json
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_ext import __version__
from verl_ext.errors import ExtError
from verl_ext.io.atomic import write_atomically
from verl_ext.plugin.checkpoint.migrations import FORMAT, upgrade

FOLDER = "verl_ext"
STATE = "state.json"
SNAPSHOT = "transfer_queue"


@dataclass(frozen=True)
class SavedState:
    path: Path
    state: dict[str, Any]

    @property
    def snapshot(self) -> Path | None:
        """The TransferQueue snapshot that holds the rows, if there are any."""
        return self.state["snapshot"] and self.path.parent.parent / self.state["snapshot"]

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise _refusal(
                self.path, f"can't be restored ({type(error).__name__}: {error})", self.path.parent
            ) from error


@contextmanager
def writing_state(checkpoint: Path, state: dict[str, Any]) -> Iterator[Path]:
    """Write ``state`` into a draft folder, let the caller add to it, and move it into place."""
    final, draft = checkpoint / FOLDER, checkpoint / f"{FOLDER}.tmp"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    document = {"format": FORMAT, "written_by": __version__, "sha256": _digest(state), "state": state}
    write_atomically(draft / STATE, [json.dumps(document)])
    yield draft
    shutil.rmtree(final, ignore_errors=True)  # left by an earlier attempt at this step
    draft.rename(final)


def read_state(checkpoint: Path, tokenizer: str | None, storage_units: int) -> SavedState | None:
    """None if the checkpoint was written without the plugin. ``tokenizer`` is compared if it is known."""
    folder = checkpoint / FOLDER
    if not folder.exists():
        return None
    path = folder / STATE
    document = _read_json(path, folder)
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise _refusal(path, "has no format number", folder)
    if document["format"] > FORMAT:
        problem = f"has format {document['format']}, and verl_ext {__version__} reads up to {FORMAT}"
        raise _refusal(path, problem, folder, remedy=f"Upgrade to verl_ext {document.get('written_by')}")
    if _digest(document.get("state")) != document.get("sha256"):
        raise _refusal(path, "does not match its checksum", folder)
    saved = SavedState(path, upgrade(document["state"], document["format"]))
    if tokenizer not in (None, saved.state["tokenizer"]):
        remedy = "Point actor_rollout_ref.model.path or .tokenizer_path at the tokenizer of that run"
        raise _refusal(path, "holds token ids from another tokenizer", folder, remedy)
    if saved.snapshot is not None:
        _check_snapshot(saved.snapshot, folder, storage_units)
    return saved


def _check_snapshot(snapshot: Path, folder: Path, storage_units: int) -> None:
    # verl's own snapshot must go too, or verl would trip over it next.
    aside = [folder] if folder in snapshot.parents else [folder, snapshot]
    _read_json(snapshot / "metadata.json", *aside)
    units = _read_json(snapshot / "simple_storage" / "storage_unit_info.json", *aside)
    if len(units) != storage_units:
        remedy = f"Set transfer_queue.backend.SimpleStorage.num_data_storage_units={len(units)}"
        raise _refusal(snapshot, f"was written by {len(units)} storage units, not {storage_units}", aside, remedy)
    names = [f"simple_storage/su_{unit['position']}_{unit['storage_unit_id']}.pkl" for unit in units]
    for path in (snapshot / name for name in ["controller_state.pkl", *names]):
        try:
            with open(path, "rb") as file:
                file.seek(-1, os.SEEK_END)
                is_whole = file.read() == pickle.STOP
        except OSError:
            is_whole = False
        if not is_whole:
            raise _refusal(path, "is missing or truncated", aside)


def _read_json(path: Path, *aside: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _refusal(path, f"is missing or truncated ({error})", list(aside)) from None


def _digest(state: Any) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _refusal(path: Path, problem: str, aside: Path | list[Path], remedy: str | None = None) -> ExtError:
    remedy = remedy or "Resume an earlier step with trainer.resume_mode=resume_path and trainer.resume_from_path"
    folders = " and ".join(map(str, aside if isinstance(aside, list) else [aside]))
    return ExtError(
        f"{path} {problem}. {remedy}, or move {folders} away to go on with an empty pool and no prefix jobs. "
        "Nothing was deleted."
    )
