"""A GPU is rarely at hand, so the runs of ``tests/gpu`` are checked here for what needs none."""

import pytest
from harness.cuda.lab import CudaLab
from harness.cuda.scenarios import OVERRIDES

from verl_ext.plugin.checks.examine import examine
from verl_ext.plugin.compose import compose


@pytest.mark.parametrize("name", ["megatron_async", "megatron_auto", "fsdp_thinned"])
def test_a_gpu_run_passes_check(name, tiny_model, tmp_path):
    (config,) = compose([*CudaLab(tmp_path, tiny_model)._defaults(tmp_path), *OVERRIDES[name]])
    table, _ = examine(config)
    assert table["Engine"].startswith(name.partition("_")[0]) and table["Engine"].endswith("vllm")
