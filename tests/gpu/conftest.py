import pytest
import torch


def pytest_ignore_collect(config):
    return config.getoption("--quick") or None


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU: see docs/development.md")
