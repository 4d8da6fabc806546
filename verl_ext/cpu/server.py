"""A rollout server with the interface of verl's vLLM server, on transformers."""

import asyncio
import random
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import TokenOutput

from verl_ext.cpu.linear import use_onednn
from verl_ext.cpu.sampling import Request, generate
from verl_ext.errors import ExtError

GATHER_SECONDS = 0.03
"""A batch starts once no request has arrived for this long."""


class CpuServer:
    """A Ray actor. It starts with random weights, so that a broken weight sync can't go unseen."""

    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        self.config = config
        model_config = omega_conf_to_dataclass(model_config)
        self.model = AutoModelForCausalLM.from_config(model_config.hf_config, dtype=torch.float32).eval()
        use_onednn(self.model)
        self.max_model_len = config.max_model_len or model_config.hf_config.max_position_embeddings
        eos = getattr(model_config.generation_config, "eos_token_id", None)
        self.eos_ids = {model_config.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None}
        self.global_steps: int | None = None
        self._seeds = random.Random(config.seed + replica_rank)
        self._queue: list[tuple[Request, asyncio.Future[int | None]]] = []
        self._model_lock = asyncio.Lock()
        self._batcher: asyncio.Task[None] | None = None
        self._paused = self._rejecting = False

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> TokenOutput:
        if any(media.values()):
            raise ExtError("The CPU rollout server takes text only.")
        request = self._request(list(prompt_ids), dict(sampling_params))
        version = self.global_steps
        if not self._rejecting:
            done = asyncio.get_running_loop().create_future()
            self._queue.append((request, done))
            self._start_batcher()
            version = await done
        return TokenOutput(
            token_ids=request.token_ids,
            log_probs=request.log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed" if request.finished else "aborted",
            extra_fields={"global_steps": version},
        )

    def _request(self, prompt_ids: list[int], params: dict[str, Any]) -> Request:
        room = self.max_model_len - len(prompt_ids)
        if room < 1:
            raise ExtError(f"A prompt of {len(prompt_ids)} tokens fills the model's context of {self.max_model_len}.")
        length = self.config.response_length
        default = min(length, self.config.prompt_length + length - len(prompt_ids))
        limit = params.pop("max_tokens") if "max_tokens" in params else params.pop("max_new_tokens", default)
        stop_ids = set(params.pop("stop_token_ids", None) or ())
        if not params.pop("ignore_eos", self.config.ignore_eos):
            stop_ids |= self.eos_ids
        request = Request(
            prompt_ids,
            max_tokens=max(1, min(limit, room)),
            rng=random.Random(params.pop("seed", self._seeds.getrandbits(64))),
            temperature=params.pop("temperature", 1.0),
            top_p=params.pop("top_p", 1.0),
            top_k=params.pop("top_k", -1),
            stop_ids=frozenset(stop_ids),
        )
        params.pop("logprobs", None)
        if params not in ({}, {"repetition_penalty": 1.0}):
            raise ExtError(f"The CPU rollout server does not implement these sampling parameters: {params}.")
        return request

    def _start_batcher(self) -> None:
        if self._batcher is None or self._batcher.done():
            self._batcher = asyncio.create_task(self._run_batches())

    async def _run_batches(self) -> None:
        size = self.config.max_num_seqs
        while self._queue and not self._paused:
            seen = 0
            while seen < len(self._queue) < size:
                seen = len(self._queue)
                await asyncio.sleep(GATHER_SECONDS)
            async with self._model_lock:
                batch, self._queue = self._queue[:size], self._queue[size:]
                if batch:
                    await self._run(batch)

    async def _run(self, batch: list[tuple[Request, asyncio.Future[int | None]]]) -> None:
        try:
            await asyncio.to_thread(generate, self.model, [request for request, _ in batch], lambda: self._paused)
        except Exception as error:
            for _, done in batch:
                done.set_exception(error)
        else:
            for _, done in batch:
                done.set_result(self.global_steps)

    async def load_weights(self, weights: dict[str, torch.Tensor], global_steps: int | None) -> None:
        async with self._model_lock:
            tied = {name: weights[source] for name, source in self.model.all_tied_weights_keys.items()}
            self.model.load_state_dict({**tied, **weights})  # Megatron sends a tied weight once
            self.global_steps = global_steps

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Return every request with the tokens that it has. Later ones wait for the resume, or are returned empty."""
        self._paused, self._rejecting = True, reject_request
        async with self._model_lock:
            queued, self._queue = self._queue, []
            for _, done in queued:
                done.set_result(self.global_steps)

    async def resume_generation(self) -> None:
        self._paused = self._rejecting = False
        self._start_batcher()

    async def _nothing_to_do(self, **kwargs: Any) -> None:
        """There is no device memory to hand over, and no cache outlives a batch."""

    sleep = wake_up = clear_kv_cache = release_kv_cache = resume_kv_cache = _nothing_to_do
    start_profile = stop_profile = _nothing_to_do
