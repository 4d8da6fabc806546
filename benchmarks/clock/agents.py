"""Stands for verl's agent workers: sends each prompt's requests, and stores the rows as they do."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from clock.mixes import PROMPT_TOKENS, Workload
from clock.servers import ENDS_AT
from clock.timeline import Timeline
from verl_ext.plugin.transfer import PARTITION
from verl_ext.plugin.workers.grades import GRADE

PutRows = Callable[[list[str], list[dict[str, Any]], list[dict[str, Any]]], None]
"""Takes keys, fields and tags."""


class Finished(NamedTuple):
    uid: str
    step: int
    """In which its prompt was sent."""
    outputs: list[TokenOutput]
    passes: list[bool]


class Agents:
    """A row's tensors are short, but its ``seq_len`` tag is its real length, by which verl and the plugin balance."""

    def __init__(
        self, client: LLMServerClient, workload: Workload, size: int, timeline: Timeline, scale: int, put: PutRows
    ) -> None:
        self._client, self._workload, self._size = client, workload, size
        self._timeline, self._scale, self._put = timeline, scale, put
        self._prompt = [0] * (PROMPT_TOKENS // scale)
        self._tasks: set[asyncio.Task] = set()
        self._unstored: list[Finished] = []
        self.stored: dict[str, Finished] = {}

    def generate_sequences(self, batch: TensorDict) -> None:
        with self._timeline.off_the_driver():
            for uid, prompt in zip(list(batch["uid"]), list(batch["index"]), strict=True):
                self._tasks.add(self._timeline.create_task(self._roll(uid, int(prompt), batch["global_steps"])))

    async def _roll(self, uid: str, prompt: int, step: int) -> None:
        responses = self._workload.group(prompt, self._size)
        ends = [len(self._prompt) + max(round(each.tokens / self._scale), 1) for each in responses]
        requests = [
            self._client.generate(f"{uid}_{session}", prompt_ids=self._prompt, sampling_params={ENDS_AT: end})
            for session, end in enumerate(ends)
        ]
        outputs = await asyncio.gather(*requests)
        self._unstored.append(Finished(uid, step, outputs, [each.passed for each in responses]))

    def store(self) -> bool:
        """Store the groups that have finished, and say whether there were any."""
        groups, self._unstored = self._unstored, []
        if not self._tasks:
            raise RuntimeError("The trainer waits, but no prompt is in flight.")
        for task in [each for each in self._tasks if each.done()]:
            self._tasks.remove(task)
            task.result()
        if groups:
            rows = [self._row(group, session) for group in groups for session in range(self._size)]
            self._put(*map(list, zip(*rows, strict=True)))
            tq.kv_batch_put([each.uid for each in groups], PARTITION, tags=[{"status": "finished"}] * len(groups))
            self.stored |= {each.uid: each for each in groups}
        return bool(groups)

    def _row(self, group: Finished, session: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
        output, score, start = group.outputs[session], float(group.passes[session]), len(self._prompt)
        tokens, count = torch.tensor(self._prompt + output.token_ids), len(output.token_ids)
        mask, scores = torch.ones(count, dtype=torch.int64), torch.zeros(count)
        scores[-1] = score
        fields = {
            "uid": group.uid,
            "session_id": session,
            "prompts": tokens[:start],
            "responses": tokens[start:],
            "input_ids": tokens,
            "position_ids": torch.arange(len(tokens)),
            "response_mask": mask,
            "loss_mask": mask,
            "rollout_log_probs": torch.full((count,), -1.0),
            "rm_scores": scores,
            "num_turns": 2,
            "extra_fields": {"reward_extra_info": {"acc": score}, GRADE: [score, count]},
        }
        tag = {"status": "success", "prompt_len": start, "response_len": count, "seq_len": len(tokens) * self._scale}
        versions = {name: output.extra_fields[name] for name in ("min_global_steps", "max_global_steps")}
        return f"{group.uid}_{session}_0", fields, {**tag, **versions, "global_steps": group.step}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._timeline.settle()
