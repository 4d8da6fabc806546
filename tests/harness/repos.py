"""Five small git repositories with real bugs, and the turns of an agent that mends them."""

import json
import os
import subprocess

from verl_ext.tasks.swe.task import SweTask

# name -> (source, the faulty text, its mend, the hidden test's assertion)
BUGS = {
    "median": (
        "def solve(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n",
        "ordered[len(ordered) // 2]",
        "(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2",
        "solve([4, 1, 3, 2]) == 2.5",
    ),
    "leap_year": (
        "def solve(year):\n    return year % 4 == 0 and year % 100 != 0\n",
        "year % 100 != 0",
        "(year % 100 != 0 or year % 400 == 0)",
        "solve(2000) and not solve(1900)",
    ),
    "chunks": (
        "def solve(items, size):\n    return [items[i : i + size] for i in range(0, len(items) - size + 1, size)]\n",
        "len(items) - size + 1",
        "len(items)",
        "solve([1, 2, 3], 2) == [[1, 2], [3]]",
    ),
    "tags": (
        "def solve(tag, tags=[]):\n    tags.append(tag)\n    return tags\n",
        "tags.append(tag)",
        "tags = [*tags, tag]",
        "solve('a') == ['a'] and solve('b') == ['b']",
    ),
    "versions": (
        "def solve(a, b):\n    return a.split('.') < b.split('.')\n",
        "a.split('.') < b.split('.')",
        "list(map(int, a.split('.'))) < list(map(int, b.split('.')))",
        "solve('1.9', '1.10')",
    ),
}
VISIBLE_TEST = "from lib import solve\n\n\ndef test_is_callable():\n    assert callable(solve)\n"


def shell(folder, script):
    identity = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    variables = {**os.environ, **identity, "GIT_ALLOW_PROTOCOL": "file"}
    result = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_task(folder, name, **fields):
    source, _, _, assertion = BUGS[name]
    repo = folder / name
    if not repo.exists():
        (repo / "tests").mkdir(parents=True)
        (repo / "lib.py").write_text(source)
        (repo / "tests" / "test_lib.py").write_text(VISIBLE_TEST)
        shell(repo, "git init --template= && git add . && git commit -m 'Add lib'")
    return SweTask(
        **{
            "repo": str(repo),
            "shell_setup": "export PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
            "test_files": {
                "tests/test_bug.py": f"from lib import solve\n\n\ndef test_bug():\n    assert {assertion}\n"
            },
            "test_script": "/usr/bin/python3 -m pytest -rA -p no:cacheprovider tests",
            "expected": {"test_is_callable": "PASSED", "test_bug": "PASSED"},
            **fields,
        }
    )


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


TREE_DIGEST = "tar --sort=name --mtime=@0 --exclude=.git -c . /tmp 2>&- | md5sum"


def busy_turns(name):
    """``mending_turns`` with several calls in a turn, each of which needs the one before."""
    _, edit, more, move, done = mending_turns(name)
    start = ["sleep .2; cp lib.py a", "mv a draft.py; mkdir notes"]
    first = "".join(call("bash", command=command) for command in start)
    return [first, edit, more + call("bash", command=TREE_DIGEST), move, done]


def mending_turns(name):
    """The mend goes into a copy, and the last call moves it into place: it passes only on rebuilt state."""
    _, old, new, _ = BUGS[name]
    return [
        call("bash", command="cp lib.py draft.py; mkdir notes; echo one >> notes/log; ln -s log notes/link"),
        call("edit", path="draft.py", old=old, new=new),
        call("bash", command="echo two >> notes/log; chmod +x draft.py; echo cached > /tmp/cache; cat notes/log"),
        call("bash", command="test -e /tmp/cache && mv draft.py lib.py"),
        "Done.",
    ]
