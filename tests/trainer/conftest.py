import pytest
from harness.lab import Lab
from harness.scenarios import Scenarios


@pytest.fixture(scope="session")
def lab(runs_folder, tiny_model):
    lab = Lab(runs_folder, tiny_model)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def runs(lab, request):
    return Scenarios(lab, slow=request.config.getoption("--slow"))


@pytest.fixture
def run(runs, request):
    return getattr(runs, request.param)
