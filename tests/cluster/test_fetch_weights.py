"""The launcher's single download."""

import pytest
from harness.settings import MODEL, compose_config
from huggingface_hub import constants

from verl_ext.plugin.driver.downloads import fetch_weights

NAME = "sentence-transformers/all-MiniLM-L6-v2"  # it is small, and has its weights in several formats


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_one_format_of_the_weights_reaches_the_cache(cache, request):
    if not request.config.getoption("--slow"):
        pytest.skip("downloads 90 MB: give --slow")
    fetch_weights(compose_config(f"{MODEL}.path={NAME}"))
    assert [path.name for path in cache.glob("*/snapshots/*/*") if path.suffix != ".json"] == ["model.safetensors"]


def test_a_folder_is_not_fetched_and_a_failed_fetch_is_left_to_the_workers(cache, monkeypatch, capsys, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fetch_weights(compose_config(f"{MODEL}.path={cache}"))
    assert "fetching" not in capsys.readouterr().out
    fetch_weights(compose_config(f"{MODEL}.path={NAME}"))
    assert f"could not fetch {NAME}" in caplog.text
