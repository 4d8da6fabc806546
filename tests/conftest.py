import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

COSTLY_FOLDERS = ("trainer", "agents", "cluster", "research")
APPTAINER = Path(__file__).parents[1] / "build/apptainer/bin"
"""Where scripts/dev_setup.sh installs it."""


def pytest_addoption(parser):
    parser.addoption("--keep-runs", type=Path, help="keep the trainer's runs in this folder, and reuse those there")
    parser.addoption("--slow", action="store_true", help="also run the cases that don't fit in CI's time")
    parser.addoption("--quick", action="store_true", help="only the unit tests that take seconds")


def pytest_configure(config):
    os.environ["PATH"] += f"{os.pathsep}{APPTAINER}"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # beside other work, torch's threads spin waiting for one another
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "not_quick: left out by --quick, though its folder is not")


def pytest_xdist_auto_num_workers(config):
    """The whole suite takes two processes, since a trainer's run leaves much of a second core idle."""
    options = config.option
    return 0 if options.file_or_dir or options.keyword or options.slow or options.quick else 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One of the two makes all of the trainer's runs, so that one Ray job runs at a time. A file stays together."""
    for item in items:
        may_use_ray = item.path.parent.name in ("trainer", "gpu") and item.path.name != "test_install.py"
        item.add_marker(pytest.mark.xdist_group("ray" if may_use_ray else item.path.stem))


def pytest_ignore_collect(collection_path, config):
    is_costly = collection_path.parent == Path(__file__).parent and collection_path.name in COSTLY_FOLDERS
    return (config.getoption("--quick") and is_costly) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("give --slow")
    if item.get_closest_marker("not_quick") and item.config.getoption("--quick"):
        pytest.skip("leave out --quick")


@pytest.fixture(scope="session")
def runs_folder(request, tmp_path_factory):
    return (request.config.getoption("--keep-runs") or tmp_path_factory.mktemp("runs")).absolute()


@pytest.fixture(scope="session")
def tiny_model(runs_folder):
    from verl_ext.commands.demo.model import warm_start

    with FileLock(runs_folder / "model.lock"):  # under --keep-runs, two processes share the folder
        if not (runs_folder / "model").exists():
            warm_start(runs_folder / "model")
    return runs_folder / "model"
