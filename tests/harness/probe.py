"""Loaded by verl in each process of a test run. It wraps verl's own classes, never ours, and records what passes."""

import os
import pickle
import time
from pathlib import Path

import torch
from wrapt import patch_function_wrapper, when_imported

FOLDER = Path(os.environ["PROBE_FOLDER"])


def current_step():
    return int(os.readlink(FOLDER / "step")) if (FOLDER / "step").is_symlink() else 0


def record(kind, **values):
    with open(FOLDER / f"events-{os.getpid()}.pkl", "ab") as file:
        file.write(pickle.dumps({"kind": kind, "step": current_step(), "time": time.time(), **values}))


def hang_if_asked(phase):
    """Holds the job still at PROBE_HANG=phase:step, for the test to kill it there."""
    if os.environ.get("PROBE_HANG") == f"{phase}:{current_step()}":
        (FOLDER / "hanging").touch()
        time.sleep(600)


def rows_of(data):
    def column(value):
        return [item.clone() for item in value.unbind()] if isinstance(value, torch.Tensor) else value.tolist()

    columns = {name: column(value) for name, value in data.items() if name != "log_probs"}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(data))]


def stored_rows(keys):
    import transfer_queue as tq

    return rows_of(tq.kv_batch_get(keys=keys, partition_id="train")) if keys else []


@when_imported("verl.trainer.ppo.v1.trainer_base")
def _watch_trainer(module):
    @patch_function_wrapper(module, "PPOTrainer.step")
    def step(original, trainer, args, kwargs):
        (FOLDER / "next").symlink_to(str(trainer.global_steps))
        (FOLDER / "next").replace(FOLDER / "step")
        record("stored", tags=module.tq.kv_list().get("train", {}))
        return original(*args, **kwargs)

    @patch_function_wrapper(module, "PPOTrainer._compute_advantage")
    def compute_advantage(original, trainer, args, kwargs):
        batch = original(*args, **kwargs)
        tags = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")}
        rows = zip(tags.items(), stored_rows(list(tags)), strict=True)
        record("fresh", size=len(batch), rows=[{**row, "key": key, "tag": tag} for (key, tag), row in rows])
        return batch

    @patch_function_wrapper(module, "PPOTrainer._update_actor")
    def update_actor(original, _, args, kwargs):
        record("sent", rows=stored_rows(args[0].keys))
        return original(*args, **kwargs)

    def record_pass(original, _, args, kwargs):
        record(original.__name__, keys=list(args[0].keys))
        return original(*args, **kwargs)

    for name in ("_compute_old_log_prob", "_compute_ref_log_prob"):
        patch_function_wrapper(module, f"PPOTrainer.{name}")(record_pass)

    @patch_function_wrapper(module, "StatefulDataLoader.state_dict")
    def save_dataloader(original, _, args, kwargs):
        hang_if_asked("save")  # the model is written, the marker is not
        return original(*args, **kwargs)


@when_imported("transfer_queue.client")
def _watch_reads(module):
    @patch_function_wrapper(module, "TransferQueueClient.get_data")
    def get_data(original, _, args, kwargs):
        """verl and this probe read by key, which does not come through here. The plugin's reads do."""
        record("read", fields=list(args[0].field_names), size=args[0].size)
        return original(*args, **kwargs)


@when_imported("verl.trainer.ppo.v1.replay_buffer")
def _watch_sampler(module):
    @patch_function_wrapper(module, "ReplayBuffer._materialize_batch")
    def materialize(original, _, args, kwargs):
        """Order rows by content rather than by arrival, so that two runs can be compared."""
        batch = original(*args, **kwargs)
        data = module.tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["input_ids"])
        content = [(key.split("_")[1:], ids.tolist()) for key, ids in zip(batch.keys, data["input_ids"], strict=True)]
        batch.reorder(sorted(range(len(batch)), key=content.__getitem__))
        return batch

    @patch_function_wrapper(module, "ReplayBuffer._clear_groups")
    def clear_groups(original, sampler, args, kwargs):
        partition, uids = args
        record("dropped", rows=stored_rows([key for key in sampler.partitions[partition] if key.split("_")[0] in uids]))
        return original(*args, **kwargs)


@when_imported("verl.trainer.ppo.v1.agent_loop_tq")
def _watch_dispatch(module):
    @patch_function_wrapper(module, "AgentLoopManagerTQ.generate_sequences")
    def generate_sequences(original, _, args, kwargs):
        record("validation" if "validate" in args[0] else "dispatch", rows=rows_of(args[0]))
        original(*args, **kwargs)
        hang_if_asked("generation")


@when_imported("verl.workers.rollout.llm_server")
def _watch_routing(module):
    @patch_function_wrapper(module, "LLMServerClient._acquire_server")
    async def acquire_server(original, _, args, kwargs):
        server_id, server = await original(*args, **kwargs)
        record("route", server=server_id, prompt=kwargs["prompt_ids"])
        return server_id, server


@when_imported("verl.workers.engine.fsdp.transformer_impl")
def _watch_optimizer(module):
    seen = {}

    def whole(tensor):
        return tensor.full_tensor().detach().clone()

    @patch_function_wrapper(module, "FSDPEngine.optimizer_step")
    def optimizer_step(original, engine, args, kwargs):
        parameters = dict(engine.module.named_parameters())
        seen["weights"] = {name: whole(value) for name, value in parameters.items()}
        seen["gradients"] = {name: whole(value.grad) for name, value in parameters.items() if value.grad is not None}
        seen["lr"] = engine.optimizer.param_groups[0]["lr"]
        hang_if_asked("update")
        return original(*args, **kwargs)

    @patch_function_wrapper(module, "BaseEngine.infer_batch")
    def infer_batch(original, _, args, kwargs):
        record("inferred", fields=list(args[0].keys()))
        return original(*args, **kwargs)

    @patch_function_wrapper(module, "BaseEngine.train_batch")
    def train_batch(original, engine, args, kwargs):
        rows = rows_of(args[0])
        output = original(*args, **kwargs)
        record("update", rank=engine.rank, rows=rows, loss=sum(output["loss"]), **seen)
        return output


if slow_part := os.environ.get("PROBE_SLOW"):

    @when_imported("verl.trainer.ppo.v1.trainer_base")
    def _slow_down(module):
        """Makes ``generation`` or ``training`` the larger cost, on a machine of any speed."""
        waits = [0.0]

        @patch_function_wrapper(module, "PPOTrainer.step")
        def step(original, trainer, args, kwargs):
            batch, timers = original(*args, **kwargs), trainer.timing_raw
            training = timers["old_log_prob"] + timers["update_actor"]
            waits.append(min(5 * training, 15) if slow_part == "generation" else 1.5 * timers["gen"])
            return batch

        slowed = "on_sample_begin" if slow_part == "generation" else "_update_actor"

        @patch_function_wrapper(module, f"PPOTrainer.{slowed}")
        def wait(original, _, args, kwargs):
            time.sleep(waits[-1] if len(waits) in range(2, 5) else 0)
            return original(*args, **kwargs)


if os.environ.get("PROBE_IMAGES"):

    @when_imported("verl.trainer.ppo.v1.trainer_base")
    def _claim_a_processor(module):
        """verl stores images only for a model that has one. The dataset must not get this one."""

        @patch_function_wrapper(module, "PPOTrainer._init_tokenizer")
        def init_tokenizer(original, trainer, args, kwargs):
            original()
            trainer.processor = object()

        @patch_function_wrapper(module, "PPOTrainer._init_dataloader")
        def init_dataloader(original, trainer, args, kwargs):
            trainer.processor = None
            original()

    @when_imported("transfer_queue")
    def _add_images(module):
        """The model is text-only, and ignores this input. It shows whether the field stays with its row."""

        @patch_function_wrapper(module, "async_kv_batch_put")  # only agent workers call it by this name
        def put(original, _, args, kwargs):
            fields = kwargs["fields"]
            for inputs, ids in zip(fields.get("multi_modal_inputs").tolist(), fields["input_ids"], strict=True):
                inputs["pixel_values"] = ids.float()[:, None]
            return original(*args, **kwargs)


if os.environ.get("PROBE_ROUTER_REPLAY"):

    @when_imported("verl.trainer.ppo.v1.trainer_base")
    def _record_routing(module):
        """Under R2, Megatron's old-log-prob pass stores the experts that it chose, for the rows that it is given."""

        @patch_function_wrapper(module, "PPOTrainer._compute_old_log_prob")
        def compute_old_log_prob(original, _, args, kwargs):
            batch = original(*args, **kwargs)
            rows = [
                {"routed_experts": (row["input_ids"] % 7).short()[:, None, None]} for row in stored_rows(batch.keys)
            ]
            return module.tq.kv_batch_put(batch.keys, "train", fields=list_of_dict_to_tensordict(rows))

        from verl.utils.tensordict_utils import list_of_dict_to_tensordict


if os.environ.get("PROBE_SCRIPTED_POLICY"):

    @when_imported("verl_ext.cpu.sampling")
    def _script_the_server(module):
        """The one exception to wrapping only verl: the server's tokens come from a script, not from the model."""
        from transformers import AutoTokenizer

        from harness.agents import Policy

        tokenizer, policy = AutoTokenizer.from_pretrained(os.environ["PROBE_SCRIPTED_POLICY"]), Policy()

        def generate(model, requests, aborted):
            for request in requests:
                request.token_ids = tokenizer.encode(policy(tokenizer.decode(request.prompt_ids)) + "<|im_end|>")
                request.log_probs, request.finished = [-1.0] * len(request.token_ids), True
                record("generate", prompt=request.prompt_ids, reply=request.token_ids)

        module.generate = generate
