"""The software-engineering agent: verl's own tool loop, given tools that share one sandbox."""

import logging
import sys
from bisect import bisect_right
from functools import partial
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput, ToolAgentLoop
from verl.experimental.agent_loop.agent_loop import ToolListWrap
from verl.tools.function_tool import FunctionTool
from verl.tools.schemas import OpenAIFunctionToolSchema

from verl_ext.config import SweConfig
from verl_ext.plugin.settings import is_requested, read_ext
from verl_ext.tasks.swe.failures import SandboxError, TaskError
from verl_ext.tasks.swe.task import read_task
from verl_ext.tasks.swe.tools import SCHEMAS
from verl_ext.tasks.swe.workspace import Workspace

logger = logging.getLogger(__name__)

_CUT = "\n[...]\n"


class _Broken(BaseException):
    """Carries an error past the tool loop, which would show it to the agent and go on to a failing grade."""


class SweAgentLoop:
    def __init__(self, **loop_arguments: Any) -> None:
        self._loop_arguments = loop_arguments
        config = loop_arguments["trainer_config"].config
        self._config = read_ext(config).swe if is_requested(config) else SweConfig()

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        task = read_task(kwargs["extra_info"]["swe"])
        async with Workspace(task, self._config, group=kwargs["uid"]) as workspace:
            loop = self._tool_loop(workspace)
            prompt = await loop.loop.run_in_executor(None, _fitted, list(kwargs["raw_prompt"]), loop)
            try:
                output = await loop.run(sampling_params, **{**kwargs, "raw_prompt": prompt})
            except _Broken as broken:
                raise SandboxError(*broken.args) from broken.__cause__
            output.reward_score = float(await workspace.passes())
        output.extra_fields["reward_extra_info"] = {"acc": output.reward_score}
        return output

    def _tool_loop(self, workspace: Workspace) -> ToolAgentLoop:
        client = self._loop_arguments["server_manager"]

        async def act(name: str, /, **arguments: Any) -> str:
            try:
                return await workspace.act(name, arguments, replayed=getattr(client, "replaying", False))
            except Exception as error:
                raise _Broken(str(error)) from error

        schemas = {each["function"]["name"]: OpenAIFunctionToolSchema.model_validate(each) for each in SCHEMAS}
        tools = [FunctionTool(name, partial(act, name), schema, is_async=True) for name, schema in schemas.items()]
        loop = ToolAgentLoop(**{**self._loop_arguments, "tools": ToolListWrap(tools)})
        loop.max_tool_response_length = 2 * self._config.max_output_bytes  # the sandbox has cut it already
        loop.max_parallel_calls = sys.maxsize  # verl drops the rest of a turn's calls; the workspace keeps their order
        return loop


def _fitted(messages: list[dict[str, Any]], loop: ToolAgentLoop) -> list[dict[str, Any]]:
    """Cut the middle of a problem that is too long. verl would cut the prompt's start, where the tools are."""

    def cut_to(characters: int) -> list[dict[str, Any]]:
        start, end = problem[: characters - characters // 2], problem[len(problem) - characters // 2 :]
        return [*messages[:-1], {**messages[-1], "content": f"{start}{_CUT}{end}"}]

    def length(prompt: list[dict[str, Any]]) -> int:
        return len(loop.continuous_token_builder.build_initial_tokens(prompt, tools=loop.tool_schemas))

    problem, limit = messages[-1]["content"], loop.prompt_length
    if (tokens := length(messages)) <= limit:
        return messages
    kept = bisect_right(range(len(problem)), limit, key=lambda characters: length(cut_to(characters))) - 1
    if kept < 1:
        raise TaskError(f"data.max_prompt_length={limit} leaves no room for a problem beside the tools. Raise it.")
    logger.warning(
        f"verl_ext: a SWE prompt has {tokens} tokens, so its problem was cut to data.max_prompt_length={limit}."
    )
    return cut_to(kept)
