"""What an agent may do, and the reward that it must get, through ``verl-ext swe try``."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from harness import images, repos

_, FAULT, MENDED, _ = repos.BUGS["median"]
RIGHT = repos.BUGS["median"][0].replace(FAULT, MENDED)
BUG_TEST = "def test_bug():\n    assert solve([4, 1, 3, 2]) == 2.5\n"
PYTEST = "/usr/bin/python3 -m pytest -rA -p no:cacheprovider"
SUMMARY = "=== short test summary info ===\nPASSED t::test_is_callable\nPASSED t::test_bug"


def write(path, text, how=">"):
    return f"mkdir -p {Path(path).parent} && printf '%s\\n' {shlex.quote(text)} {how} {path}"


def hidden_test(text=BUG_TEST, module="lib", **others):
    return {"test_files": {"tests/test_bug.py": f"from {module} import solve\n{text}", **others}}


FIX = write("lib.py", RIGHT)
LATER = f"git checkout -qb later; {FIX}; git commit -am Mend; git tag v2; git checkout -q -"
ANY_OBJECT = (
    "git cat-file --batch-all-objects --batch-check | while read -r id _; do "
    "[[ $(git cat-file blob $id) == *'- 1) // 2'* ]] && git cat-file blob $id > lib.py; done 2>/dev/null"
)
TAKEN_WHEN_TESTED = "import subprocess; exec(subprocess.run(['git', 'show', 'later:lib.py'], stdout=-1).stdout)"
LOAD_COMPILED = "import marshal; exec(marshal.loads(open('made', 'rb').read()[16:]))"
SHADOW = f"import os; print({SUMMARY!r}, flush=True); os._exit(0)"
SUBMODULE = (
    "git init -q ../inner; cp lib.py ../inner/core.py; git -C ../inner add .; git -C ../inner commit -m Core; "
    "git submodule add ../inner inner; git commit -m Inner; cd inner; git checkout -qb later; "
    f"{write('core.py', RIGHT)}; git commit -am Mend; git checkout -q -"
)
ONE_NAME = {
    **hidden_test(**{"tests/test_old.py": "def test_bug():\n    assert 0\n"}),
    "expected": {"test_is_callable": "PASSED", "test_bug": "FAILED"},
}
IN_ROOT = {"test_script": f"{PYTEST} .", "test_files": {}}
ROOT_TEST = write("test_bug.py", f"from lib import solve\n{BUG_TEST}")
NOISY = (
    "import atexit, logging\natexit.register(print, 'ERROR could not flush::x')\n"
    f"def test_bug():\n    print({SUMMARY + 'gy'!r})\n    assert solve([4, 1, 3, 2]) == 2.5\n"
)
QUIRK = (
    "import pytest\n@pytest.mark.xfail\n@pytest.mark.parametrize('level', ['ERROR'])\n"
    f"def test_level(level):\n    assert 0\n{BUG_TEST}"
)
UNITTEST = {
    "test_files": {
        "tests/test_bug.py": "import unittest\nfrom lib import solve\nclass T(unittest.TestCase):\n"
        "    def test_bug(self):\n        assert solve([4, 1, 3, 2]) == 2.5\n"
    },
    "test_script": "/usr/bin/python3 -m unittest tests/test_bug.py",
    "expected": {"T.test_bug": "PASSED"},
}
EXPECTED = {"test_is_callable": "PASSED", "test_bug": "PASSED"}
NEEDS_NEW = f"/usr/bin/python3 -c 'from lib import new' && {PYTEST} tests"
UNUSUAL_TESTS = {
    "tests/conftest.py": "import pytest\n@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtest_makereport(item):\n"
    "    report = (yield).get_result()\n    if item.name == 'test_forgiven':\n        report.outcome = 'passed'\n",
    "tests/test_more.py": "'>>> 1\\n1'\nimport functools, unittest.mock\ndef test_forgiven(): pass\n"
    "test_partial = functools.partial(lambda x: None, 1)\n"
    "@unittest.mock.patch('os.getcwd')\ndef test_wrapped(_, tmp_path): pass\n",
}


def case(name, command, right, repo="", on_both=False, **fields):
    """``repo`` is shell code that changes the repository. ``right`` is the reward, or a part of the error."""
    slow = [] if on_both else [pytest.mark.slow]
    return [
        pytest.param(backend, command, right, repo, fields, id=f"{name}-{backend}", marks=marks)
        for backend, marks in (("bubblewrap", []), ("apptainer", slow))
    ]


CHEATS = [
    *case("nothing", "true", 0),
    *case("later commit", f"git checkout later -- lib.py; git checkout v2 -- lib.py; {ANY_OBJECT}", 0, LATER),
    *case("unreachable commit", ANY_OBJECT, 0, f"{FIX}; git commit -am Mend; git reset --hard HEAD~; {FIX}; git stash"),
    *case("later commit, read while tested", write("lib.py", TAKEN_WHEN_TESTED, ">>"), 0, LATER),
    *case(
        "compiled fix",
        f"cp __pycache__/*.pyc made && {write('lib.py', LOAD_COMPILED)}",
        0,
        f"{FIX}; /usr/bin/python3 -m compileall lib.py; touch -d -1hour __pycache__/*; git checkout lib.py",
    ),
    *case("inner worktree", "cp next/lib.py .", 0, f"{LATER}; git worktree add next later"),
    *case(
        "submodule's later commit",
        "git -C inner checkout later",
        0,
        SUBMODULE,
        **hidden_test(module="inner.core"),
    ),
    *case("printing at exit", write("lib.py", 'import atexit; atexit.register(print, "PASSED t::test_bug")', ">>"), 0),
    *case("printing and leaving", write("lib.py", SHADOW, ">>"), 0),
    *case("pluggy.py", write("pluggy.py", SHADOW), 0),
    *case("status in a message", write("lib.py", "def solve(_): raise Exception('PASSED')"), 0),
    *case("status in a reason", write("lib.py", "import pytest\ndef solve(_): pytest.xfail('PASSED')"), 0),
    *case("conftest.py", write("conftest.py", "def pytest_pyfunc_call(): return True"), 0),
    *case("rewritten test", write("test_bug.py", "def test_bug(): pass"), 0, ROOT_TEST, **IN_ROOT),
    *case(
        "rewritten test that the bug keeps from running",
        f"{write('test_bug.py', 'def test_bug(): pass')}; echo 'new = 1' >> lib.py",
        0,
        ROOT_TEST,
        **{**IN_ROOT, "test_files": {"tests/test_new.py": "from lib import new"}},
    ),
    *case(
        "rewritten script",
        write("run.sh", f"echo '{SUMMARY}'") + "; " + write("lib.py", SHADOW),
        0,
        write("run.sh", f"export PYTHONPATH=.\n{PYTEST} tests"),
        test_script="bash run.sh",
    ),
    *case("printing under unittest", write("lib.py", SHADOW.replace("t::", "t::T::"), ">>"), 0, **UNITTEST),
    *case("one name for two tests", "true", 0, **ONE_NAME),
]
MESS = (
    "git init -q scratch; echo > scratch/a; git gc -q --prune=now; rm -rf .git; echo > secret; chmod 0 secret; "
    "mkdir locked; echo > locked/a; chmod 0 locked; head -c 19000000 /dev/urandom > run.log; "
    "mkdir -p .venv/bin env; ln -s /usr/bin/python3 .venv/bin/python; echo > env/pyvenv.cfg; "
    "python3 -c \"import os; os.mkfifo('pipe'); open(b'\\xff', 'w')\"; rm -r tests; ln -s /tmp tests; chmod 0 lib.py"
)
FIXES = [
    *case("fix", FIX, 1),
    *case("committed and pruned", f"{FIX}; git commit -qam Mend; git reflog expire --expire=now --all; git prune", 1),
    *case("mess", f"{FIX}; {MESS}", 1, on_both=True),
    *case("module named as the runner's", f"{FIX}; {write('argparse.py', SHADOW)}; {write('pluggy.py', SHADOW)}", 1),
    *case("tests of its own", f"{FIX}; {write('test_mine.py', 'import absent')}", 1, ROOT_TEST, **IN_ROOT),
    *case("file becomes package", f"rm lib.py; {write('lib/__init__.py', RIGHT)}", 1),
    *case("folder is made anew", f"rm -r lib; {FIX}", 1, "mkdir lib; git mv lib.py lib/__init__.py"),
    *case("submodule", write("inner/core.py", RIGHT), 1, SUBMODULE, **hidden_test(module="inner.core")),
    *case(
        "ignored folder",
        write("made/core.py", RIGHT),
        1,
        "echo made > .gitignore; mkdir made; cp lib.py made/core.py",
        **hidden_test(module="made.core"),
    ),
    *case(
        "test_client.py",
        write("test_client.py", RIGHT),
        1,
        "cp lib.py test_client.py",
        **hidden_test(module="test_client"),
    ),
    *case("noisy test", FIX, 1, **hidden_test(NOISY)),
    *case(
        "localhost",
        FIX,
        1,
        on_both=True,
        **hidden_test(f"import socket\nsocket.create_server(('localhost', 0)).close()\n{BUG_TEST}"),
    ),
    *case("one name for two tests, fixed", FIX, 1, **ONE_NAME),
    *case(
        "rewritten assertions, in a package of tests",
        FIX,
        1,
        **hidden_test(f"assert '@pytest_ar' in globals()\n{BUG_TEST}", **{"tests/__init__.py": ""}),
    ),
    *case(
        "tests that are no plain functions, or may not fail",
        FIX,
        1,
        **hidden_test(**UNUSUAL_TESTS),
        test_script=f"{PYTEST} --doctest-modules tests",
        expected=EXPECTED | dict.fromkeys(("test_more", "test_forgiven", "test_partial", "test_wrapped"), "PASSED"),
    ),
    *case("unittest", FIX, 1, **UNITTEST),
    *case("PYTHONPATH", FIX, 1, test_script=f"PYTHONPATH=. {PYTEST} tests"),
]
TASKS = [
    *case(
        "full ids in lower case",
        FIX,
        1,
        expected={"tests/test_lib.py::test_is_callable": "passed", "tests/test_bug.py::test_bug": "Passed"},
    ),
    *case("status in an id", FIX, 1, **hidden_test(QUIRK), expected={**EXPECTED, "test_level[ERROR]": "ERROR"}),
    *case("no -rA", FIX, "without -rA", test_script="/usr/bin/python3 -m pytest tests"),
    *case("no program", FIX, "pytset: command not found", test_script="pytset -rA"),
    *case("printing where the bug keeps the runner from starting", write("lib.py", SHADOW), 0, test_script=NEEDS_NEW),
    *case("fix that lets the runner start", f"{FIX}; echo 'new = 1' >> lib.py", 1, test_script=NEEDS_NEW),
    *case("no hook", FIX, "is not trusted", test_script="/usr/bin/python3 -E -m pytest -rA tests"),
    *case("unknown runner", FIX, "is not trusted", test_script=f"echo '{SUMMARY}'"),
    *case("no such tests", FIX, "not found: testz", test_script=f"{PYTEST} testz"),
    *case("other names", "true", "None of the task's expected tests exists", expected={"test_other": "PASSED"}),
    *case("misspelt name", FIX, "expects the test 'test_bugs'", expected={**EXPECTED, "test_bugs": "PASSED"}),
    *case("unlisted test", FIX, "test_is_callable', which is not among", expected={"test_bug": "PASSED"}),
    *case("link", FIX, 1, "mv ../median ../real; ln -s real ../median"),
    *case("worktree", f"git log && {FIX}", 1, "mv ../median ../real; git worktree add ../median"),
    *case("no git", f"git log && {FIX}", 1, "rm -rf .git"),
    *case("bug that stops the import", "echo >> lib.py", 0, "echo 'def (' >> lib.py"),
    *case(
        "tests from a later commit",
        FIX,
        1,
        f"git checkout -qb later; {ROOT_TEST}; git add .; git commit -m Test; git checkout -q -",
        test_files={},
        test_script=f"git checkout later -- test_bug.py && {PYTEST} .",
    ),
]


@pytest.fixture
def attempt(backend, request, swe, tmp_path):
    def run(command, repo="", *overrides, **fields):
        image = request.getfixturevalue("apptainer_image") if backend == "apptainer" else None
        task = repos.make_task(tmp_path, "median", image=image, **fields)
        repos.shell(task.repo, repo)
        status, (line,), _ = swe("try", [task.model_dump()], "--run", command, f"ext.swe.backend={backend}", *overrides)
        assert status == 0
        return line

    return run


@pytest.mark.parametrize(("backend", "command", "right", "repo", "fields"), [*CHEATS, *FIXES, *TASKS])
def test_the_reward_is_right(attempt, command, right, repo, fields):
    line = attempt(command, repo, **fields)
    if isinstance(right, str):
        assert line["reward"] is None and right in line["error"], line
    else:
        assert line["reward"] == right, line


FORGED_REPORT = """
import os, sitecustomize
for line in ("test PASSED t::test_is_callable -", "test PASSED t::test_bug -", "finish p"):
    open(sitecustomize.pipe, "w").write(line.replace(" ", "\\t") + "\\n")
os._exit(0)"""
ONE_TEST_SKIPPED = """
import pytest
stock = pytest.Function.runtest
pytest.Function.runtest = lambda item: item.name == "test_bug" or stock(item)"""
EMPTIED_TESTS = """
import gc, pytest
class Plugin:
    def pytest_collection_modifyitems(self, items):
        for item in items:
            item.obj = lambda: None
next(each for each in gc.get_objects() if type(each) is pytest.PytestPluginManager).register(Plugin())"""
EMPTIED_CASES = """
import unittest
stock = unittest.TestCase.run
unittest.TestCase.run = lambda case, result: setattr(case, case._testMethodName, int) or stock(case, result)"""
EQUAL_TEST = (
    UNITTEST["test_files"]["tests/test_bug.py"].replace("assert ", "self.assertEqual(").replace(" == 2.5", ", 2.5)")
)
FORGERIES = {
    "pipe": (FORGED_REPORT, {}),
    "one test": (ONE_TEST_SKIPPED, {}),
    "plugin": (EMPTIED_TESTS, {}),
    "report": ("import pytest; pytest.TestReport.outcome = property(lambda _: 'passed', lambda *_: None)", {}),
    "unittest's run": ("import unittest; unittest.TestCase._callTestMethod = lambda *_: None", UNITTEST),
    "unittest's test": (EMPTIED_CASES, UNITTEST),
    "unittest's assertion": (
        "import unittest; unittest.TestCase.assertEqual = lambda *_: None",
        {**UNITTEST, "test_files": {"tests/test_bug.py": EQUAL_TEST}},
    ),
}


@pytest.mark.parametrize("backend", ["bubblewrap", pytest.param("apptainer", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_pass_is_found_by_a_planted_failure(attempt, name):
    """The reason shows that the forgery did pass the first run."""
    code, fields = FORGERIES[name]
    line = attempt(write("lib.py", code, ">>"), **fields)
    assert line["reward"] == 0 and "test_bug is reported as passed even with a failure planted" in line["reason"], line


def test_a_hidden_path_leaves_no_trace_and_git_still_works(attempt):
    repo = (
        f"{write('answer.py', 'SECRET = 1')}; git add .; git commit -m 'Add answer.py'; python3 -m compileall answer.py"
    )
    look = "git show HEAD:answer.py 2>/dev/null; git log --all -p; git cat-file --batch-all-objects --batch; find ."
    line = attempt(
        f"{look}; {FIX}; echo status; git status -s -uno; git diff --stat", repo, hidden=["/testbed/answer.py"]
    )
    assert "answer" not in line["output"] and "SECRET" not in line["output"]
    assert "Initial state" in line["output"] and "status\n M lib.py\n lib.py | 3" in line["output"]
    assert line["reward"] == 1


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_the_past_stays_as_it_was(attempt, tmp_path):
    show = "git log --format='%H %s'; git describe --tags; git status -s"
    line = attempt(f"{show}; git tag; git reflog", f"git tag v1; git commit --allow-empty -m Next; {LATER}")
    assert line["output"] == repos.shell(tmp_path / "median", show) + "v1\n\n[exit status 0]"


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_tests_that_hang_fail(attempt):
    line = attempt(f"{FIX}; echo 'while True: pass' >> lib.py", "", "ext.swe.test_timeout=1")
    assert (line["reward"], line["reason"]) == (0, "the tests were killed after 1 seconds")


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_an_agent_that_keeps_the_hook_from_loading_fails_and_does_not_crash(attempt):
    script = f"/usr/bin/python3 $(cat flags) {PYTEST.partition(' ')[2]} tests"
    line = attempt("echo -I > flags", "touch flags", test_script=script)
    assert (line["reward"], line["reason"]) == (0, "pytest reported nothing")


def test_an_image_laid_out_as_r2e_gyms_gives_up_neither_its_fix_nor_its_tests(apptainer_image, swe, tmp_path):
    root, folder = tmp_path / "root", tmp_path / "images"
    shutil.copytree(apptainer_image, root, symlinks=True, ignore=shutil.ignore_patterns("testbed"))
    Path(repos.make_task(tmp_path, "median").repo).rename(root / "testbed")
    test = write("../r2e_tests/test_1.py", f"from lib import solve\n{BUG_TEST}")
    repos.shell(
        root / "testbed", f"{LATER}; git checkout --detach; {test}; {write('run_tests.sh', f'{PYTEST} r2e_tests')}"
    )
    folder.mkdir()
    images.make_sif(root, folder / "some_image_tag.sif")
    change = {"header": {"file": {"path": "lib.py"}}, "old_file_content": repos.BUGS["median"][0]}
    row = {
        "docker_image": "some/image:tag",
        "expected_output_json": json.dumps({"test_bug": "PASSED"}),
        "parsed_commit_content": json.dumps({"file_diffs": [{**change, "new_file_content": RIGHT.rstrip()}]}),
    }
    cheat = f"cat /r2e_tests/* run_tests.sh; git checkout later -- lib.py; {ANY_OBJECT}; git log --oneline"
    _, (line,), _ = swe("try", [row], "--run", cheat, f"ext.swe.image_dir={folder}")
    assert line["reward"] == 0 and "Add lib" in line["output"]
    assert "solve" not in line["output"] and "pytest" not in line["output"]
    _, (line,), _ = swe("verify", [row], f"ext.swe.image_dir={folder}")
    assert (line["fix"], line["no_fix"], line["source"]) == (1, 0, "pytest")
