"""Streams rows from a file, a folder, a glob or a Hugging Face dataset."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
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
_NOT_DATA = re.compile(r"(?i:(readme|licen[cs]e|notice)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|_success)")


def source_name(source: str) -> str:
    """The last part of the path that says more than "test" or "data"."""
    path = Path(source)
    if not (path.exists() or is_glob(source)):
        return path.name
    path = Path(os.path.abspath(path if path.is_dir() else path.with_name(uncompressed(path).stem)))
    return next((part for part in reversed(path.parts[1:]) if not _NAMELESS.fullmatch(part)), path.name)


def read_rows(source: str, known: Collection[str], split: str | None, subset: str | None, note: Note) -> Iterator[Row]:
    """``known`` are the columns by which a table's header is found."""
    path, card = Path(source), Path(source, "README.md")
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        note("Dataset cards that chose the files to read", str(card))
        return _dataset(source, split, subset, note)
    if subset and (path / subset).is_dir():
        path, subset = path / subset, None
    if (path / "dataset_dict.json").is_file():
        return _dataset(str(path), split, subset, note, is_saved=True)
    if path.is_dir() or is_glob(source):
        files = _data_files(local_files(str(path)), note)
        if not files:
            raise ExtError(f"No data file matches {source}. Their names end in {', '.join(SUFFIXES)}.")
        root = path if path.is_dir() else Path(os.path.commonpath([each.parent for each in files]))
        splits = {each: _split_named(each.relative_to(root).as_posix()) for each in files}
        # "train" is the datasets library's name for all of a folder that has no splits.
        assumed = split if split == "train" and path.is_dir() and not any(splits.values()) else None
    elif os.path.lexists(source) or suffix_of(path) in SUFFIXES or source.startswith(("/", ".", "~")):
        splits, assumed = {path: None}, _split_named(path.name) or _SPLITS.get(path.parent.name.lower())
    else:
        return _dataset(source, split, subset, note)
    if subset not in (None, "default"):
        raise ExtError(f"{source} has no subset {subset!r}. Leave out --subset, or name one of its folders.")

    def rows(paths: list[Path]) -> Iterator[Row]:
        for each, name in zip(paths, map(str, paths), strict=True):
            for row in read_file(each, known, note):
                row.file, row.split = name, splits[each] or assumed
                yield row

    is_chosen = len(set(filter(None, splits.values()))) > 1
    return _of_one_split(source, rows(_chosen_files(source, splits, split, note)), split, note, is_chosen)


def _needs_a_choice(source: str, splits: Iterable[str]) -> ExtError:
    names = ", ".join(sorted(splits, key=lambda name: (name != "train", name)))
    return ExtError(f"{source} has the splits {names}. Choose one with --split, or all with --split '{EVERY_SPLIT}'.")


def _data_files(files: list[Path], note: Note) -> list[Path]:
    files = [each for each in files if not _NOT_DATA.fullmatch(each.name)]
    for each in files:
        if suffix_of(each) not in SUFFIXES:
            note("Files that were not read, as their names show no format of rows", str(each))
    return [each for each in files if suffix_of(each) in SUFFIXES]


def _split_named(name: str) -> str | None:
    if shard := _SHARD.match(name := name.lower()):
        return _SPLITS.get(shard[1], shard[1])
    return next((_SPLITS[word] for word in re.split(r"[-._ /\d]+", name) if word in _SPLITS), None)


def _chosen_files(source: str, splits: Mapping[Path, str | None], split: str | None, note: Note) -> list[Path]:
    """All of them, unless their names give several splits or the wanted one."""
    named, wanted = set(filter(None, splits.values())), split and _canonical(split)
    if split == EVERY_SPLIT or (len(named) < 2 and wanted not in named):
        return list(splits)
    if wanted not in named:
        raise _needs_a_choice(source, named)
    for path in splits:
        if splits[path] != wanted:
            note(f"Files that were not read, as they are not of the split {split}", str(path))
    return [path for path in splits if splits[path] == wanted]


def _of_one_split(source: str, rows: Iterator[Row], split: str | None, note: Note, is_chosen: bool) -> Iterator[Row]:
    """Goes by the rows' column ``split``, and else by their file's name. Nothing mixes two splits unless asked to.

    ``is_chosen`` says that the rows were picked from a source's several splits already. Their column may then have
    another name for that split, but only one.
    """
    if split == EVERY_SPLIT:
        yield from rows
        return
    wanted, found = split and _canonical(split), set[str]()
    for row in rows:
        if its_split := split_of(row) or row.split:
            found.add(its_split)
        if row.problem:
            yield row
        elif is_chosen or not wanted:
            if len(found) < 2:  # otherwise it reads on only to name them all
                yield row
        elif not its_split:
            raise ExtError(f"{row.place}: has no column 'split' to choose by. Leave out --split.")
        elif its_split == wanted:
            yield row
        else:
            note(f"Rows left out, as they are not of the split {split}", row.place)
    if is_chosen and len(found) > 1:
        raise ExtError(
            f"The split {split} of {source} has rows whose column 'split' says {', '.join(sorted(found))}. "
            f"Name that split's own files, and choose their rows with --split, or all with --split '{EVERY_SPLIT}'."
        )
    if not is_chosen and found and (wanted not in found if wanted else len(found) > 1):
        raise _needs_a_choice(source, found)


def _canonical(split: str) -> str:
    return _SPLITS.get(split := split.strip().lower(), split)


def split_of(row: Row) -> str | None:
    inner = row.values.get("extra_info")
    split = row.values.get("split", inner.get("split") if isinstance(inner, dict) else None)
    return None if is_blank(split) else _canonical(str(split))


def _dataset(name: str, split: str | None, subset: str | None, note: Note, is_saved: bool = False) -> Iterator[Row]:
    """``is_saved`` is for a folder that ``save_to_disk`` wrote."""
    import datasets

    def rows(chosen: list[str]) -> Iterator[Row]:
        for each in chosen:
            stream = splits[each].to_iterable_dataset() if is_saved else splits[each]
            for number, values in enumerate(stream.decode(False), start=1):
                row = make_row(f"row {number}" + (f" of {each}" if len(chosen) > 1 else ""), values)
                row.file, row.split = name, _canonical(each)
                yield row

    if is_saved and subset not in (None, "default"):
        raise ExtError(f"{name} has no subset {subset!r}. Choose one of its splits with --split.")
    try:
        splits = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset, streaming=True)
        chosen = [each for each in splits if len(splits) == 1 or split in (EVERY_SPLIT, each)]
        if not chosen:
            raise _needs_a_choice(name, splits)
        yield from _of_one_split(name, rows(chosen), split, note, is_chosen=len(splits) > 1)
    except ExtError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise ExtError(f"{name} is not a file, and can't be read as a dataset: {error}") from None
