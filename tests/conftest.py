from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--keep-runs", type=Path, help="keep the trainer's runs in this folder, and reuse those there")
    parser.addoption("--slow", action="store_true", help="also run the cases that don't fit in CI's time")


@pytest.fixture(scope="session")
def runs_folder(request, tmp_path_factory):
    return (request.config.getoption("--keep-runs") or tmp_path_factory.mktemp("runs")).absolute()


@pytest.fixture(scope="session")
def tiny_model(runs_folder):
    from verl_ext.demo.model import warm_start

    if not (runs_folder / "model").exists():
        warm_start(runs_folder / "model")
    return runs_folder / "model"
