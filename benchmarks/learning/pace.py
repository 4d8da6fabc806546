"""Loaded by verl in each process of bench_clock.py's runs. Holds each reply back for as long as a file says."""

import asyncio
import os
from pathlib import Path
from typing import Any

from wrapt import patch_function_wrapper, when_imported

SLOTS = 64
"""Rollouts that decode at once. A token takes as long however few there are, so a step waits for the longest."""


@when_imported("verl.workers.rollout.llm_server")
def _pace(module: Any) -> None:
    slots = asyncio.Semaphore(SLOTS)

    @patch_function_wrapper(module, "LLMServerClient.generate")
    async def generate(original: Any, client: Any, args: Any, kwargs: Any) -> Any:
        output = await original(*args, **kwargs)
        async with slots:
            await asyncio.sleep(len(output.token_ids) * float(Path(os.environ["PACE_FILE"]).read_text()))
        return output
