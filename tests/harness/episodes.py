"""Runs real agent loops through the plugin's wrapper in this process, against a scripted server."""

import asyncio

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap, _agent_loop_registry
from verl.tools.tool_registry import load_all_tools
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.rollout.replica import TokenOutput

from harness.lab import HERE
from harness.settings import compose_config
from verl_ext.commands.demo.model import byte_tokenizer
from verl_ext.core.prefix.cuts import Trajectory
from verl_ext.core.prefix.transcript import turn_spans
from verl_ext.core.records import Prefix, Trace
from verl_ext.plugin.workers.agent_loop import COLUMN, PrefixAgentLoop, pack_job

TOKENIZER = byte_tokenizer()
LIVE_VERSION = 7


class Server:
    def __init__(self, policy):
        self.policy, self.calls = policy, []

    async def generate(self, request_id, *, prompt_ids, sampling_params, **kwargs):
        self.calls.append((list(prompt_ids), sampling_params))
        await asyncio.sleep(0)
        tokens = TOKENIZER.encode(self.policy(TOKENIZER.decode(prompt_ids)) + "<|im_end|>")
        tokens = tokens[: sampling_params.get("max_tokens")]
        stamps = dict.fromkeys(("min_global_steps", "max_global_steps"), LIVE_VERSION)
        return TokenOutput(token_ids=tokens, log_probs=[-1.0] * len(tokens), extra_fields=stamps)


class Bench:
    def __init__(self, *overrides):
        self.config = compose_config("+ext=prefix", "data.max_response_length=60000", *overrides)
        self.tools = load_all_tools(tool_config_path=str(HERE / "tools.yaml"), function_tool_path=None)
        _agent_loop_registry.update({entry.name: entry for entry in OmegaConf.load(HERE / "agent_loops.yaml")})

    async def episode(self, agent, policy, question, prefix=None, server=None, sampling_params=None, **columns):
        """The episode's output, and the calls that reached the server."""
        server = server or Server(policy)
        loop = PrefixAgentLoop(
            trainer_config=DictConfigWrap(self.config),
            server_manager=server,
            tokenizer=TOKENIZER,
            processor=None,
            hf_model_type="qwen3",
            dataset_cls=RLHFDataset,
            data_config=DictConfigWrap(self.config.data),
            tools=ToolListWrap(self.tools),
        )
        columns = {"raw_prompt": [{"role": "user", "content": question}], "uid": "group", "global_steps": 3, **columns}
        job = {COLUMN: pack_job(agent, prefix or Prefix())}
        return await loop.run(sampling_params or {"logprobs": True}, **columns, **job), getattr(server, "calls", None)

    def run(self, *args, **kwargs):
        return asyncio.run(self.episode(*args, **kwargs))


def trace_of(output):
    return Trace(**output.extra_fields[COLUMN])


def trajectory_of(output):
    sequence = output.prompt_ids + output.response_ids
    return Trajectory(
        [sequence[span] for span in turn_spans(trace_of(output), len(sequence))], trace_of(output).observations
    )


def following(turns):
    """A policy that says ``turns`` in order."""
    return lambda prompt: turns[prompt.count("<|im_start|>a") - 1]
