import pytest
from harness.lab import Lab
from harness.scenarios import Scenarios


@pytest.fixture(scope="session")
def lab(runs_folder, tiny_model):
    lab = Lab(runs_folder, tiny_model)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def runs(lab):
    return Scenarios(lab)


@pytest.fixture
def run(runs, request):
    return getattr(runs, request.param)
