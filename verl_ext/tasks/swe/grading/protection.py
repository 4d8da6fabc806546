"""Which of the agent's changes are discarded before grading."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from verl_ext.tasks.swe.task import WORKDIR, SweTask

_JUNK = (".git", "__pycache__", "*.pyc", ".pytest_cache")
_PROTECTED = (
    *("tests", "conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"),
    *("pyproject.toml", "sitecustomize*", "usercustomize*", "*.pth", "*.dist-info", "*.egg-info", "*.egg-link"),
    *(".venv", "site-packages", "dist-packages"),
)
"""Names, at any depth, of tests and of what can reconfigure or replace a test run."""
_RUNNER_MODULES = ("pytest", "_pytest", "pluggy", "iniconfig", "unittest")
_RUN_BY_SCRIPT = re.compile(
    r"(?:^|[;&|({]|\b(?:(?:ba)?sh|python[\d.]*|source)\s)\s*(?:\w+=\S*\s+|-\w+\s+)*(?=([\w./-]+))", re.MULTILINE
)


def _any_of(patterns: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


_IS_JUNK, _IS_PROTECTED, _IS_TEST = _any_of(_JUNK), _any_of(_PROTECTED), _any_of(["test_*.py", "*_test.py", "tests.py"])


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def is_junk(path: str) -> bool:
    return bool(_IS_JUNK.match(posixpath.basename(path)))


def may_hold_tests(path: str) -> bool:
    """Source files have such names too, so only a run of the tests can tell."""
    return bool(_IS_TEST.match(posixpath.basename(path)))


def scripts_of(task: SweTask) -> set[str]:
    """The paths, existing or not, of the scripts through which the task starts its tests."""
    text = "\n".join([task.test_script, *(text for name, text in task.test_files.items() if name.endswith(".sh"))])
    words = {posixpath.normpath(word).removeprefix(f"{WORKDIR}/") for word in _RUN_BY_SCRIPT.findall(text)}
    scripts = {word for word in words if word.endswith(".sh") or "test" in word.lower()}
    return scripts | ({"Makefile", "makefile", "GNUmakefile"} if "make" in words else set())


class Protection:
    def __init__(self, task: SweTask, is_folder: Mapping[str, bool]) -> None:
        self._is_folder = is_folder
        self._patterns = _any_of(task.protected)
        ours = {*map(posixpath.normpath, task.test_files), *task.hidden_paths()}
        environments = {posixpath.dirname(path) for path in is_folder if path.endswith("/pyvenv.cfg")}
        scripts = {path for path in scripts_of(task) if is_folder.get(path) is False}
        self._paths = {"test", *ours, *environments, *scripts, *(each.rstrip("/") for each in task.protected)}
        self._needed_folders = {parent for path in ours for parent in parents(path)}

    def covers(self, path: str) -> bool:
        """Whether this path, and so everything below it, stays as it was."""
        if path in self._paths or self._patterns.match(path) or _IS_PROTECTED.match(posixpath.basename(path)):
            return True
        return path not in self._is_folder and "/" not in path and path.partition(".")[0] in _RUNNER_MODULES

    def needs_folder(self, path: str) -> bool:
        """Whether hidden files or the task's test files lie below it, which the agent's sandbox does not show."""
        return path in self._needed_folders
