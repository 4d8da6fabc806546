"""The paced rollout servers, behind verl's own router and clients."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from clock import hardware
from clock.hardware import Model
from clock.replica import Replica, Request
from clock.timeline import Timeline

ENDS_AT = "ends_at"
"""The sampling parameter that says how long the prompt and the whole response will be."""


class Servers:
    """Stands for verl's server manager, and for the checkpoint manager that pauses the servers.

    One stored token stands for ``scale`` real ones. Its id is the version of the weights that made it.
    """

    def __init__(self, config: DictConfig, model: Model, timeline: Timeline, scale: int) -> None:
        rollout, self._model, self._timeline, self._scale = config.actor_rollout_ref.rollout, model, timeline, scale
        gpus = rollout.tensor_model_parallel_size
        capacity = hardware.kv_capacity(model, gpus, rollout.gpu_memory_utilization)
        count = config.trainer.nnodes * config.trainer.n_gpus_per_node // gpus
        self.replicas = [Replica(model.paces[gpus], capacity, rollout.max_num_seqs) for _ in range(count)]
        self._limit = rollout.response_length // scale
        self._replies: dict[Request, asyncio.Future] = {}
        self._version, self._is_awake = 0, False

    def get_client(self, client_cls: type = LLMServerClient) -> LLMServerClient:
        router = GlobalRequestLoadBalancer({str(place): self._handle(each) for place, each in enumerate(self.replicas)})
        methods = ("acquire_server", "release_server", "require_acquire_fields", "require_release_fields")
        handle = SimpleNamespace(**{name: self._remote(getattr(router, name)) for name in methods})
        rollout = SimpleNamespace(name="vllm", response_length=self._limit)
        return client_cls(SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout)), handle)

    def _remote(self, method: Callable) -> SimpleNamespace:
        def remote(**kwargs: Any) -> asyncio.Future:
            reply = self._timeline.create_future()
            reply.set_result(method(**kwargs))
            return reply

        return SimpleNamespace(remote=remote)

    def _handle(self, replica: Replica) -> SimpleNamespace:
        def generate(prompt_ids: list[int], sampling_params: dict[str, Any], **unused: Any) -> asyncio.Future:
            request = Request(len(prompt_ids) * self._scale, (sampling_params[ENDS_AT] - len(prompt_ids)) * self._scale)
            replica.add(request)
            return self._replies.setdefault(request, self._timeline.create_future())

        return SimpleNamespace(generate=SimpleNamespace(remote=generate))

    def _reply(self, request: Request) -> None:
        has_ended = request.made == request.wanted
        count = min(round(request.made / self._scale), request.wanted // self._scale - (not has_ended))
        self._replies.pop(request).set_result(
            TokenOutput(
                token_ids=[self._version] * count,
                stop_reason="completed" if has_ended else "aborted",
                extra_fields={"global_steps": self._version},
            )
        )

    def wait(self, seconds: float) -> None:
        with self._timeline.off_the_driver():
            self._timeline.settle()
            for replica in self.replicas if self._is_awake else ():
                for request in replica.run(seconds):
                    self._reply(request)
            self._timeline.now += seconds
            self._timeline.settle()

    def abort_replicas(self) -> None:
        self._is_awake = False
        with self._timeline.off_the_driver():
            self._timeline.settle()
            for replica in self.replicas:
                for request in replica.abort():
                    self._reply(request)

    def sleep_replicas(self) -> None:
        self._is_awake = False
        self.wait(hardware.SLEEP_SECONDS)

    def update_weights(self, global_steps: int) -> None:
        self.wait(hardware.SLEEP_SECONDS + 2 * self._model.parameters / hardware.SYNC_BYTES_PER_SECOND)
        self._version, self._is_awake = global_steps, True

    def resume_generation_replicas(self) -> None:
        """They have been at work since their weights came."""
