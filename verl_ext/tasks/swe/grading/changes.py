"""Reads the agent's changes from outside its sandbox, so that nothing it did to git or to its tools can matter."""

import filecmp
import os
import stat
import tarfile
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from verl_ext.tasks.swe.failures import SandboxError
from verl_ext.tasks.swe.grading.protection import Protection, is_junk
from verl_ext.tasks.swe.repository import Stages
from verl_ext.tasks.swe.sandbox import layers
from verl_ext.tasks.swe.sandbox.base import Sandbox
from verl_ext.tasks.swe.sandbox.scratch import Scratch

MAX_BYTES = 256 << 20
"""Of more than this, the largest new files are left out."""
_BYTES_PER_ENTRY = 4096
_MAX_PATH = 1000


class Changes:
    """What differs in the repository, less the protected paths. The files are moved out, so close the sandbox next."""

    def __init__(self, sandbox: Sandbox, stages: Stages) -> None:
        self.deleted: list[str] = []
        self.written: dict[str, Path] = {}
        """Files, links and new folders, by their paths in the repository."""
        self._is_folder, self._is_layer = stages.is_folder, sandbox.is_layer
        self._protection = Protection(sandbox.task, stages.is_folder)
        self._children = defaultdict(list)
        for path in stages.is_folder:
            self._children[path.rpartition("/")[0]].append(path)
        self._before, self._after = stages.for_agent.repository_on_host(), sandbox.repository_on_host()
        self._found: list[tuple[bool, int, str]] = []
        self._scratch = Scratch()
        try:
            self._walk()
            self._take()
        except OSError as error:
            self.close()
            raise SandboxError(f"Could not read the agent's changes: {error}") from error

    @property
    def added(self) -> list[str]:
        return [path for path in self.written if path not in self._is_folder]

    def _walk(self) -> None:
        if not os.path.lexists(self._after) and self._is_layer:
            return
        if self._after.is_symlink() or not self._after.is_dir():
            self._delete_below("")
            return
        folders = [("", not self._is_layer)]
        while folders:
            folder, is_whole = folders.pop()
            (self._after / folder).chmod(0o700)
            is_whole = is_whole or layers.is_opaque(self._after / folder)
            paths = {f"{folder}/{name}".removeprefix("/") for name in os.listdir(self._after / folder)}
            for path in self._children[folder] if is_whole else ():
                if path not in paths:
                    self._delete(path)
            folders += [(path, is_whole) for path in paths if self._visit(path)]

    def _visit(self, path: str) -> bool:
        """Note a change at this path, and say whether it is a folder to look into."""
        if is_junk(path) or self._protection.covers(path) or len(os.fsencode(path)) > _MAX_PATH:
            return False
        status, was_folder = (self._after / path).lstat(), self._is_folder.get(path)
        if stat.S_ISDIR(status.st_mode):
            if was_folder is None and os.path.lexists(self._after / path / "pyvenv.cfg"):
                return False
            if not was_folder:
                self._delete(path)
                self._found.append((True, 0, path))
            return True
        is_content = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if stat.S_ISREG(status.st_mode):
            (self._after / path).chmod(status.st_mode | 0o600)
        if was_folder or not is_content:  # a layer's mark of a deletion is no content either
            if not self._delete(path):
                return False
        elif self._protection.needs_folder(path) or (was_folder is False and self._is_unchanged(path, status)):
            return False
        if is_content:
            self._found.append((was_folder is None, status.st_size, path))
        return False

    def _is_unchanged(self, path: str, status: os.stat_result) -> bool:
        if self._is_layer:
            return False
        before, after = self._before / path, self._after / path
        with suppress(OSError):
            if before.lstat().st_mode == status.st_mode:
                is_link = stat.S_ISLNK(status.st_mode)
                return before.readlink() == after.readlink() if is_link else filecmp.cmp(before, after, shallow=False)
        return False

    def _delete(self, path: str) -> bool:
        """Delete what may be deleted, and say whether the path is then gone."""
        if path not in self._is_folder or is_junk(path):
            return not self._protection.needs_folder(path)
        if self._protection.covers(path) or not self._delete_below(path) or self._protection.needs_folder(path):
            return False
        self.deleted.append(path)
        return True

    def _delete_below(self, folder: str) -> bool:
        return all([self._delete(path) for path in self._children[folder]])  # a list, so that all are tried

    def _take(self) -> None:
        room = MAX_BYTES
        for index, (_, size, path) in enumerate(sorted(self._found)):
            if size + _BYTES_PER_ENTRY <= room:
                room -= size + _BYTES_PER_ENTRY
                source, self.written[path] = self._after / path, self._scratch.path / str(index)
                if stat.S_ISDIR(source.lstat().st_mode):
                    self.written[path].mkdir()
                else:
                    source.rename(self.written[path])

    def discard(self, paths: Collection[str]) -> None:
        self.deleted = [each for each in self.deleted if not any(f"{path}/".startswith(f"{each}/") for path in paths)]
        self.written = {path: source for path, source in self.written.items() if path not in paths}

    def add_to(self, archive: tarfile.TarFile, mtime: float) -> None:
        for path, source in sorted(self.written.items()):
            entry, status = tarfile.TarInfo(f"./{path}"), source.lstat()
            entry.mode, entry.mtime = 0o755 if status.st_mode & stat.S_IXUSR else 0o644, int(mtime)
            if stat.S_ISREG(status.st_mode):
                entry.size = status.st_size
                with open(source, "rb") as file:
                    archive.addfile(entry, file)
            else:
                is_link = stat.S_ISLNK(status.st_mode)
                entry.type, entry.linkname = (
                    (tarfile.SYMTYPE, os.readlink(source)) if is_link else (tarfile.DIRTYPE, "")
                )
                archive.addfile(entry)

    def close(self) -> None:
        self._scratch.close()
