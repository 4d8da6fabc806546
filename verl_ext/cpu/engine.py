"""verl's FSDP2 engine, registered for the CPU."""

from dataclasses import replace

import torch
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        # verl offloads a forward-only model to pinned memory, and pinning needs an accelerator.
        config = self.engine_config  # type: ignore[has-type]
        self.engine_config = replace(config, forward_only=False, offload_policy=False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = config
