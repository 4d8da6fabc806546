"""Streams rows from a file, a folder, a glob or a Hugging Face dataset."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from verl_ext.errors import ExtError
from verl_ext.io.cells import is_blank
from verl_ext.io.files import is_glob, local_files, uncompressed
from verl_ext.io.formats import SUFFIXES, Note, Row, make_row, read_file, suffix_of

EVERY_SPLIT = "*"
# The words by which the datasets library tells a file's split.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_NAMELESS = re.compile(
    rf"(?:{'|'.join(_SPLITS)}|data|default|main|part|shard|of|[-_.]|(?:0\d*|\d)(?!\d))*|.*[*?].*", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|_success", re.IGNORECASE
)

_Part = tuple[str, str | None, Iterator[Row]]
"""A file or a dataset's split: its name, the split that this name gives, and its rows, which are not yet read."""


def source_name(source: str) -> str:
    """The last part of the path that says more than "test" or "data"."""
    path = Path(source)
    if not (path.exists() or is_glob(source)):
        return path.name
    path = Path(os.path.abspath(path if path.is_dir() else path.with_name(uncompressed(path).stem)))
    return next((part for part in reversed(path.parts[1:]) if not _NAMELESS.fullmatch(part)), path.name)


def read_rows(source: str, known: Collection[str], split: str | None, subset: str | None, note: Note) -> Iterator[Row]:
    """``known`` are the columns by which a table's header is found. Nothing mixes two splits unless asked to.

    A split is chosen by the parts' names, if they give several, and otherwise by the rows' column ``split``.
    """
    parts, wanted, found = _parts(source, known, subset, note), split and _canonical(split), set[str]()
    named = {its_split for _, its_split, _ in parts if its_split}
    is_chosen, picked = len(named) > 1, split if split in named else wanted  # a dataset may have dev and validation
    if is_chosen and picked not in (*named, EVERY_SPLIT):
        raise _needs_a_choice(source, named)
    # "train" is the datasets library's name for all of a folder that has no splits.
    assumed = wanted if wanted == "train" and not named and os.path.isdir(source) else None
    for name, its_split, rows in parts:
        if picked in named and its_split != picked:
            note(f"Files that were not read, as they are not of the split {split}", name)
            continue
        for row in rows:
            row.file, row.split = name, _split_of(row) or (_canonical(its_split) if its_split else assumed)
            found.update(filter(None, [row.split]))
            if row.problem or is_chosen or wanted in (None, EVERY_SPLIT, row.split):
                yield row
            elif row.split:
                note(f"Rows left out, as they are not of the split {split}", row.place)
            else:
                raise ExtError(f"{row.place}: has no column 'split' to choose by. Leave out --split.")
    if wanted != EVERY_SPLIT and is_chosen and len(found) > 1:  # the column may have another name for it, but one
        raise ExtError(
            f"The split {split} of {source} has rows whose column 'split' says {', '.join(sorted(found))}. "
            f"Name that split's own files, and choose their rows with --split, or all with --split '{EVERY_SPLIT}'."
        )
    if wanted != EVERY_SPLIT and not is_chosen and found and (wanted not in found if wanted else len(found) > 1):
        raise _needs_a_choice(source, found)


def _parts(source: str, known: Collection[str], subset: str | None, note: Note) -> list[_Part]:
    path, card = Path(source), Path(source, "README.md")
    is_local = os.path.lexists(source) or is_glob(source) or suffix_of(path) in SUFFIXES or source[:1] in "/.~"
    if has_card := card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        note("Dataset cards that chose the files to read", str(card))
    if has_card or not is_local:
        return _dataset(source, subset)
    if subset and (path / subset).is_dir():
        path /= subset
    elif subset not in (None, "default"):
        raise ExtError(f"{source} has no subset {subset!r}. Leave out --subset, or name one of its folders.")
    if not (path.is_dir() or is_glob(source)):
        return [
            (source, _split_named(path.name) or _SPLITS.get(path.parent.name.lower()), read_file(path, known, note))
        ]
    files = [each for each in local_files(str(path)) if not _NOT_DATA.fullmatch(each.name)]
    for each in files:
        if suffix_of(each) not in SUFFIXES:
            note("Files that were not read, as their names show no format of rows", str(each))
    if not (files := [each for each in files if suffix_of(each) in SUFFIXES]):
        raise ExtError(f"No data file matches {source}. Their names end in {', '.join(SUFFIXES)}.")
    root = path if path.is_dir() else Path(os.path.commonpath([each.parent for each in files]))
    is_saved = (path / "dataset_dict.json").is_file()  # save_to_disk gives each split a folder
    splits = (f.parent.name if is_saved else _split_named(f.relative_to(root).as_posix()) for f in files)
    return [(str(each), split, read_file(each, known, note)) for each, split in zip(files, splits, strict=True)]


def _needs_a_choice(source: str, splits: Iterable[str]) -> ExtError:
    names = ", ".join(sorted(splits, key=lambda name: (name != "train", name)))
    return ExtError(f"{source} has the splits {names}. Choose one with --split, or all with --split '{EVERY_SPLIT}'.")


def _split_named(name: str) -> str | None:
    if shard := _SHARD.match(name := name.lower()):
        return _canonical(shard[1])
    return next((_SPLITS[word] for word in re.split(r"[-._ /\d]+", name) if word in _SPLITS), None)


def _canonical(split: str) -> str:
    return _SPLITS.get(split := split.strip().lower(), split)


def _split_of(row: Row) -> str | None:
    inner = row.values.get("extra_info")
    split = row.values.get("split", inner.get("split") if isinstance(inner, dict) else None)
    return None if is_blank(split) else _canonical(str(split))


def _dataset(name: str, subset: str | None) -> list[_Part]:
    import datasets

    def rows(stream: datasets.IterableDataset) -> Iterator[Row]:
        try:
            yield from (make_row(f"row {number}", each) for number, each in enumerate(stream.decode(False), start=1))
        except Exception as error:
            raise ExtError(f"Can't read the dataset {name}: {error}") from None

    try:
        splits = datasets.load_dataset(name, subset, streaming=True)
    except Exception as error:  # the hub's client raises many kinds
        raise ExtError(f"{name} is not a file, and can't be read as a dataset: {error}") from None
    return [(f"{name} ({split})", split, rows(stream)) for split, stream in splits.items()]
