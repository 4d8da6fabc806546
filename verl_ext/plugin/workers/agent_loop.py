"""Runs the user's own agent loop, unchanged, against a client that replays a prefix."""

from array import array
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import hydra
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, _agent_loop_registry
from verl.workers.rollout.replica import TokenOutput

from verl_ext.core.prefix.transcript import Transcript
from verl_ext.core.records import Prefix

COLUMN = "verl_ext"
"""Names both the dataset column that carries a job out and the entry of ``extra_fields`` that brings a trace back."""


def pack_job(agent_name: str, prefix: Prefix) -> dict[str, Any]:
    """verl stores this with every output and sends it to the reward worker, so tokens travel as bytes."""
    return {
        "agent_name": agent_name,
        "turns": [array("i", turn).tobytes() for turn in prefix.turns],
        "observations": prefix.observations,
        "opening": array("i", prefix.opening).tobytes(),
    }


def _unpack_prefix(job: dict[str, Any]) -> Prefix:
    turns = [array("i", turn).tolist() for turn in job["turns"]]
    return Prefix(turns, list(job["observations"]), array("i", job["opening"]).tolist())


class _Diverged(BaseException):
    """Ends an episode in strict mode. Like a cancellation, it passes a loop's ``except Exception``."""


class EpisodeClient:
    """Stands in for ``server_manager`` in one episode. Not a dataclass: Hydra would turn that into a config."""

    def __init__(self, server: Any, config: Any, prefix: Prefix, group: str, weights_version: int) -> None:
        self.replaying = False
        """Whether the latest reply was a whole saved turn. Siblings get the same one, so a loop may share its work."""
        self._server = server
        self._rollout_config = config.actor_rollout_ref.rollout
        self._strict = config.ext.prefix.on_divergence == "restart"
        # verl routes by request id, and gives the server a random one. Siblings that share an id share a replica,
        # which computes their prefix once. Under full_determinism the server gets this id, so it can't be shared.
        is_shared = (prefix.turns or prefix.opening) and not self._rollout_config.full_determinism
        self._route = f"prefix-{group}" if is_shared else None
        self._dispatch_version = weights_version
        self._live_versions: list[int] = []
        self.transcript = Transcript(prefix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._server, name)

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **kwargs: Any
    ) -> TokenOutput:
        prompt = list(prompt_ids)  # the loop may extend its own list
        limit_key, limit = self._limit(len(prompt), sampling_params)
        saved, self.replaying = self.transcript.begin_call(prompt, limit)
        if self._strict and self.transcript.trace.divergences:
            raise _Diverged
        if self.replaying:
            stamps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self._dispatch_version)
            output = TokenOutput(token_ids=[], stop_reason="completed", extra_fields=stamps)
        else:
            if saved:  # the server's default limit knows nothing of the prefix, and siblings share the dict
                sampling_params = {**sampling_params, limit_key: limit - len(saved)}
            try:
                output = await self._server.generate(
                    self._route or request_id, prompt_ids=prompt + saved, sampling_params=sampling_params, **kwargs
                )
            except BaseException:
                self.transcript.fail_call()
                raise
            stamps = output.extra_fields
            self._live_versions += [stamps[key] for key in ("min_global_steps", "max_global_steps") if key in stamps]
        self.transcript.end_call(prompt, saved, output.token_ids)
        if saved:
            output.token_ids = [*saved, *output.token_ids]
            if sampling_params.get("logprobs"):  # 0.0, because verl's losses multiply by the mask
                output.log_probs = [0.0] * len(saved) + list(output.log_probs or ())
        return output

    def _limit(self, prompt_length: int, sampling_params: dict[str, Any]) -> tuple[str, int]:
        """The name and size of this call's token limit, had there been no prefix."""
        for key in ("max_tokens", "max_new_tokens"):
            if sampling_params.get(key) is not None:
                return key, sampling_params[key]
        config = self._rollout_config
        return "max_tokens", config.response_length - max(prompt_length - config.prompt_length, 0)

    def finish(self, outputs: list[AgentLoopOutput]) -> bool:
        """Mask the prefix in the episode's outputs, and attach the trace. False if they must not be trained on."""
        trace = self.transcript.trace
        for output in outputs:
            output.response_mask = self.transcript.mask(output.prompt_ids, output.response_ids, output.response_mask)
        trace.has_loss = bool(outputs) and any(outputs[-1].response_mask)
        stamps = {}
        if trace.tokens_replayed:
            if trace.irregular or (outputs and not trace.has_loss):
                return False
            if versions := [version for version in self._live_versions if version is not None]:
                stamps = {"min_global_steps": min(versions), "max_global_steps": max(versions)}
        for output in outputs:
            output.extra_fields = {**output.extra_fields, **stamps, COLUMN: asdict(trace)}
        return True


class PrefixAgentLoop:
    """verl builds this for each training episode, with the arguments that it would give the user's loop."""

    def __init__(self, **loop_arguments: Any) -> None:
        self._loop_arguments = loop_arguments

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        job = kwargs.pop(COLUMN)
        config, server = self._loop_arguments["trainer_config"].config, self._loop_arguments["server_manager"]
        divergences = 0
        # If the prefix diverges in strict mode, leaves nothing to train on, or can't be located in the output,
        # the episode runs again without one.
        for prefix in (_unpack_prefix(job), Prefix()):
            client = EpisodeClient(
                server, config, prefix, kwargs["uid"], weights_version=int(kwargs["global_steps"]) - 1
            )
            with suppress(_Diverged):
                result = await self._build_loop(job["agent_name"], client).run(sampling_params, **kwargs)
                client.transcript.trace.divergences += divergences
                if client.finish(result if isinstance(result, list) else [result]):
                    break
            divergences = client.transcript.trace.divergences
        return result

    def _build_loop(self, name: str, client: EpisodeClient) -> Any:
        if name not in _agent_loop_registry:
            raise ValueError(f"Agent loop {name!r} is not registered. Registered: {sorted(_agent_loop_registry)}.")
        config, arguments = _agent_loop_registry[name], {**self._loop_arguments, "server_manager": client}
        if list(config) == ["_target_"]:  # spares Hydra's milliseconds, in every episode
            return hydra.utils.get_object(config["_target_"])(**arguments)
        return hydra.utils.instantiate(config, **arguments)
