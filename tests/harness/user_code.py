"""What a user would bring: rewards, agent loops and a sampler. None of it knows about the plugin."""

import asyncio
import math
import zlib

import numpy as np
from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput, SingleTurnAgentLoop
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

from harness.probe import record


def reward(data_source, solution_str, ground_truth, extra_info):
    record("reward", text=solution_str, truth=ground_truth)
    fault = extra_info.get("fault")
    if fault == "reward raises":
        raise RuntimeError("the grader fell over")
    if "score" in extra_info:
        return extra_info["score"]
    correct = float(solution_str == ground_truth and fault != "fails")
    return {"score": math.nan if fault == "reward is NaN" else correct, "acc": correct}


def signed_reward(data_source, solution_str, ground_truth, extra_info):
    """A bare +1 or -1, which verl also reports as ``acc``."""
    return 2 * reward(data_source, solution_str, ground_truth, extra_info)["score"] - 1


def seeded(sampling_params, kwargs, turn=0):
    label = f"{kwargs['global_steps']} {kwargs['raw_prompt']} {kwargs['session_id']} {turn}"
    return {**sampling_params, "seed": zlib.crc32(label.encode())}


class SeededLoop(SingleTurnAgentLoop):
    """The same weights give the same rollouts."""

    async def run(self, sampling_params, **kwargs):
        return await super().run(seeded(sampling_params, kwargs), **kwargs)


class MismatchedLoop(SeededLoop):
    """Its log-probs differ from the trainer's, as those of a real server do."""

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        output.response_logprobs = [value + 0.05 for value in output.response_logprobs]
        return output


class SlowLoop(SeededLoop):
    """Every third prompt takes long enough to be in flight when a step ends."""

    async def run(self, sampling_params, **kwargs):
        await asyncio.sleep(4 * (kwargs["index"] % 3 == 0))
        return await super().run(sampling_params, **kwargs)


FAULTS_OF_ONE_EPISODE = {2: "crash", 3: "reward raises", 4: "reward is NaN", 5: "empty"}
FAULTS_OF_A_STEP = {6: "no budget", 8: "fails", 9: "reward is NaN"}


def fault_of(step, index, session):
    if step == 2 and index % 4 == 0:  # all but one, or all, of a group
        return "crash" if session or index % 8 else None
    return FAULTS_OF_A_STEP.get(step) or (FAULTS_OF_ONE_EPISODE.get(step) if index % 2 == session == 0 else None)


class FaultyLoop(SeededLoop):
    async def run(self, sampling_params, **kwargs):
        fault = fault_of(kwargs["global_steps"], kwargs["index"], kwargs["session_id"])
        record("episode", uid=kwargs["uid"], session=kwargs["session_id"], fault=fault)
        if fault == "crash":
            raise RuntimeError("the episode fell over")
        output = await super().run({**sampling_params, **({"max_tokens": 1} if fault == "no budget" else {})}, **kwargs)
        if fault == "empty":
            output.response_ids, output.response_mask, output.response_logprobs = [], [], []
        output.extra_fields["fault"] = fault
        return output


class ScriptedLoop(SeededLoop):
    """Every other prompt always fails, and its replies are cut short. The others pass in half of their rollouts."""

    async def run(self, sampling_params, **kwargs):
        is_hopeless = kwargs["index"] % 2 == 0
        output = await super().run({**sampling_params, **({"max_tokens": 3} if is_hopeless else {})}, **kwargs)
        output.extra_fields["score"] = float(not is_hopeless and kwargs["session_id"] % 2)
        return output


class UngradedLoop(SeededLoop):
    """In steps 2 and 3, every other prompt has one pass among NaNs, and then among Nones. Step 4 has only Nones."""

    async def run(self, sampling_params, **kwargs):
        output, step = await super().run(sampling_params, **kwargs), kwargs["global_steps"]
        if step in (2, 3) and kwargs["index"] % 2:
            output.extra_fields["score"] = 1.0 if kwargs["session_id"] == 0 else math.nan if step == 2 else None
        elif step == 4:
            output.extra_fields["score"] = None
        return output


class StepwiseLoop(AgentLoopBase):
    """Answers in three calls, and returns one output for each, with made-up MoE routing."""

    async def run(self, sampling_params, **kwargs):
        question = history = await self.ct_build_initial_tokens(list(kwargs["raw_prompt"]))
        outputs = []
        for turn in range(3):
            reply = await self.server_manager.generate(
                request_id=kwargs["uid"],
                prompt_ids=history,
                sampling_params={**seeded(sampling_params, kwargs, turn), "max_tokens": 3},
            )
            outputs.append(
                AgentLoopOutput(
                    prompt_ids=history,
                    response_ids=reply.token_ids,
                    response_mask=[1] * len(reply.token_ids),
                    response_logprobs=reply.log_probs,
                    routed_experts=np.array(history + reply.token_ids)[:, None, None] % np.array([[5, 7]]),
                    num_turns=2,
                    metrics={},
                    extra_fields=reply.extra_fields,
                )
            )
            history = history + reply.token_ids
        text = self.tokenizer.decode(history[len(question) :], skip_special_tokens=True)
        grade = reward(None, text, kwargs["reward_model"]["ground_truth"], {})
        outputs[-1].reward_score, outputs[-1].extra_fields["reward_extra_info"] = grade["score"], grade
        return outputs


class UserSampler(ReplayBufferAsync):
    def sample(self, global_steps, partition_id, batch_size):
        batch, metrics = super().sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        return batch, {**metrics, "user/sampled": len(batch)}
