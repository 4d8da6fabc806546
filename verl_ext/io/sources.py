"""Streams rows from a file, a folder, a glob or a Hugging Face dataset."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from verl_ext.errors import ExtError
from verl_ext.io import formats
from verl_ext.io.cells import is_blank
from verl_ext.io.formats import Note, Row, column_key, json_lines, open_text

__all__ = ["EVERY_SPLIT", "Row", "column_key", "json_lines", "local_files", "open_text", "read_rows", "source_name"]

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
_NOT_DATA = re.compile(r"(?:readme|licen[cs]e|notice)(?:\.\w+)?|dataset_(?:infos?|dict)\.json|_success", re.IGNORECASE)
_SUFFIXES = (*formats.JSON, *formats.TABLES, *formats.ARROW)


def _suffix(path: Path) -> str:
    return formats.uncompressed(path).suffix.lower()


def source_name(source: str) -> str:
    """The last part of the path that says more than "test" or "data"."""
    path = Path(source)
    if not (path.exists() or _is_glob(source)):
        return path.name
    path = Path(os.path.abspath(path if path.is_dir() else path.with_name(formats.uncompressed(path).stem)))
    return next((part for part in reversed(path.parts[1:]) if not _NAMELESS.fullmatch(part)), path.name)


def _is_glob(source: str) -> bool:
    return not os.path.lexists(source) and "://" not in source and any(each in source for each in "*?[")


def local_files(source: str) -> list[Path]:
    """Every file that ``source`` names, but for hidden ones inside its folders."""

    def refuse(error: OSError) -> None:
        raise ExtError(f"{error.filename}: {error.strerror}.")

    files: set[Path] = set()
    for name in glob.glob(os.path.expanduser(source), recursive=True) if _is_glob(source) else [source]:
        if os.path.isdir(name):
            for folder, folders, names in os.walk(name, onerror=refuse, followlinks=True):
                folders[:] = [each for each in folders if not each.startswith((".", "__"))]
                files.update(Path(folder, each) for each in names if not each.startswith("."))
        elif os.path.lexists(name):
            files.add(Path(name))
    return sorted(files)


def read_rows(
    source: str,
    known_columns: Collection[str],
    split: str | None,
    subset: str | None,
    note: Note = lambda what, where: None,
    ignore: Collection[Path] = (),
) -> Iterator[Row]:
    path = Path(source)
    if path.is_dir():
        card = path / "README.md"
        if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
            note("Dataset cards that chose the files to read", str(card))
            return _dataset(source, split, subset, note)
        if subset and (path / subset).is_dir():
            path, subset = path / subset, None
        if (path / "dataset_dict.json").is_file():
            return _dataset(str(path), split, subset, note, is_saved=True)
        files = [each for each in local_files(str(path)) if each not in ignore]
        if not any(_suffix(each) in _SUFFIXES for each in files):
            return _dataset(source, split, subset, note)  # it reads archives and some rarer formats
        splits = _splits(_data_files(files, _SUFFIXES, note), path)
        if split == "train" and not any(splits.values()):  # the datasets library's name for all of such a folder
            return _files(source, splits, known_columns, split, subset, note, assumed=split)
    elif _is_glob(source):
        files = [each for each in local_files(source) if each not in ignore]
        if not (files := _data_files(files, (*_SUFFIXES, _suffix(path) or ".txt"), note)):
            raise ExtError(f"No data file matches {source}.")
        splits = _splits(files, Path(os.path.commonpath([each.parent for each in files])))
    elif os.path.lexists(source) or _suffix(path) in _SUFFIXES or source.startswith(("/", ".", "~")):
        assumed = _splits([path], path.parent)[path] or _SPLITS.get(path.parent.name.lower())
        return _files(source, {path: None}, known_columns, split, subset, note, assumed)
    else:
        return _dataset(source, split, subset, note)
    return _files(source, splits, known_columns, split, subset, note)


def _needs_a_choice(source: str, splits: Iterable[str]) -> ExtError:
    names = ", ".join(sorted(splits, key=lambda name: (name != "train", name)))
    return ExtError(f"{source} has the splits {names}. Choose one with --split, or all with --split '{EVERY_SPLIT}'.")


def _data_files(files: list[Path], suffixes: Collection[str], note: Note) -> list[Path]:
    files = [each for each in files if not _NOT_DATA.fullmatch(each.name)]
    for each in files:
        if _suffix(each) not in suffixes:
            note("Files that were not read, as their names show no format of rows", str(each))
    return [each for each in files if _suffix(each) in suffixes]


def _splits(files: list[Path], root: Path) -> dict[Path, str | None]:
    """Each file's split, if its name or that of a folder below ``root`` gives one."""

    def split(name: str) -> str | None:
        if shard := _SHARD.match(name):
            return _SPLITS.get(shard[1], shard[1])
        return next((_SPLITS[word] for word in re.split(r"[-._ /\d]+", name) if word in _SPLITS), None)

    return {each: split(each.relative_to(root).as_posix().lower()) for each in files}


def _files(
    source: str,
    splits: dict[Path, str | None],
    known_columns: Collection[str],
    split: str | None,
    subset: str | None,
    note: Note,
    assumed: str | None = None,
) -> Iterator[Row]:
    """A split is chosen by the files' names, if they give several, and otherwise by the rows."""
    if subset not in (None, "default"):
        raise ExtError(f"{source} has no subset {subset!r}. Leave out --subset, or name one of its folders.")
    paths, named = list(splits), set(filter(None, splits.values()))
    wanted = split and _canonical(split)
    if split != EVERY_SPLIT and (len(named) > 1 or wanted in named):
        if wanted not in named:
            raise _needs_a_choice(source, named)
        paths = [path for path in splits if splits[path] == wanted]
        for path in sorted(splits.keys() - paths):
            note(f"Files that were not read, as they are not of the split {split}", str(path))

    def rows() -> Iterator[Row]:
        for path in paths:
            found, name = formats.read_file(path, known_columns, note), str(path)
            if len(splits) > 1 and _suffix(path) == ".json":
                head = list(islice(found, 2))
                if len(head) == 1 and not head[0].problem and head[0].values.keys().isdisjoint(known_columns):
                    note("Files that were not read, as they hold one object and no problem", name)
                    continue
                found = chain(head, found)
            for row in found:
                row.file, row.split = name, splits[path] or assumed
                yield row

    return _of_one_split(source, rows(), split, note, is_chosen=len(named) > 1)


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
                row = formats.make_row(f"row {number}" + (f" of {each}" if len(chosen) > 1 else ""), values)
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
        if os.path.isdir(name):
            raise ExtError(f"Can't read the folder {name} as a dataset: {error}") from None
        raise ExtError(f"Can't read {name} as a dataset, and it is not a file: {error}") from None
