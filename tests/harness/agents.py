"""A user's stateful agents, and a scripted policy for them. The tiny model can't call tools."""

import asyncio
import re
import time
import uuid
from collections import Counter

from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from harness import repos

TARGET = 4


class Tally(BaseTool):
    """For verl's tool_agent. Like a real tool, it prints the time."""

    async def execute(self, instance_id, parameters, agent_data):
        total = agent_data.extra_fields["total"] = agent_data.extra_fields.get("total", 0) + parameters["amount"]
        return ToolResponse(text=f"{total} at {time.time():.5f}"), 0.0, {}


def tally_reward(data_source, solution_str, ground_truth, extra_info):
    """From the environment's state, not from the text."""
    return float(extra_info.get("total") == TARGET)


class TallyLoop(AgentLoopBase):
    """A loop with its own parser and state, and an argument from its YAML entry."""

    def __init__(self, *args, habit, **kwargs):
        super().__init__(*args, **kwargs)
        self.habit = habit

    async def run(self, sampling_params, **kwargs):
        prompt = await self.ct_build_initial_tokens(list(kwargs["raw_prompt"]))
        tokens, mask, log_probs, total, request_id = list(prompt), [], [], 0, uuid.uuid4().hex
        for turn in range(TARGET + 1):
            if self.habit == "rewrites" and turn == 1:
                tokens[len(prompt)] += 1
            calls = [
                self.server_manager.generate(request_id, prompt_ids=tokens, sampling_params=sampling_params)
                for _ in range(2 if self.habit == "concurrent" and turn == 0 else 1)
            ]
            reply = (await asyncio.gather(*calls))[0]
            amount = re.search(r'"amount": (\d)', self.tokenizer.decode(reply.token_ids))
            total += int(amount[1]) if amount else 0
            observation = self.tokenizer.encode(f"<|im_start|>t{total}<|im_end|><|im_start|>a") if amount else []
            tokens += reply.token_ids + observation
            mask += [1] * len(reply.token_ids) + [0] * len(observation)
            log_probs += reply.log_probs + [0.0] * len(observation)
        limit = self.rollout_config.response_length
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=tokens[len(prompt) :][:limit],
            response_mask=mask[:limit],
            response_logprobs=log_probs[:limit],
            num_turns=TARGET + 1,
            metrics={},
            extra_fields={**reply.extra_fields, "total": total},
        )


class Policy:
    """The question is "TASK PASSES". Of every four episodes, PASSES get the last call right."""

    def __init__(self):
        self.decisions = Counter()

    def __call__(self, prompt):
        task, passes = re.match(r"<\|im_start\|>u(\w+) (\d)", prompt).groups()
        turns = repos.busy_turns(task) if task in repos.BUGS else [repos.call("add", amount=1)] * TARGET + ["Done."]
        turn = prompt.count("<|im_start|>a") - 1
        text = turns[turn]
        if turn == len(turns) - 2:
            question = prompt.partition("<|im_end|>")[0]
            self.decisions[question] += 1
            if self.decisions[question] % 4 >= int(passes):
                text = repos.call("bash", command="true") if task in repos.BUGS else repos.call("add", amount=2)
        return f"{uuid.uuid4().hex[:6]} {text}"  # no two generated turns are alike
