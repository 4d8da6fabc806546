"""The CPU engine's tree against verl's own pass, in one FSDP2 engine. The platform needs a process of its own."""

import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch


@pytest.mark.not_quick
def test_a_tree_changes_no_log_prob_loss_or_gradient(tmp_path):
    variables = {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.platform"}
    variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | variables, check=True, timeout=600)
    stock, tree = torch.load(tmp_path / "results.pt")
    assert tree.pop("tokens") < stock.pop("tokens") / 3
    for name, expected in stock.items():
        assert (tree[name] - expected).norm() < 1e-4 * expected.norm(), name


def batch():
    from verl.utils import tensordict_utils as tu

    rng, rows = random.Random(0), []
    for prompt in ([*range(3, 30), *rng.choices(range(99), k=size)] for size in (1, 4, 9)):
        for _ in range(6):
            response = rng.choices(range(3), k=rng.randint(2, 7))
            mask = torch.arange(len(response)) >= rng.randint(0, 1)  # as under a prefix
            rows.append(
                {
                    "prompts": prompt,
                    "responses": response,
                    "input_ids": prompt + response,
                    "position_ids": range(len(prompt + response)),
                    "response_mask": mask.long(),
                    "loss_mask": mask.long(),
                    "old_log_probs": [-5.5] * len(response),
                    "advantages": [rng.gauss(0, 1)] * len(response),
                }
            )
    rng.shuffle(rows)
    columns = {name: [torch.as_tensor(row[name]) for row in rows] for name in rows[0]}
    tensors = {name: torch.nested.as_nested_tensor(each, layout=torch.jagged) for name, each in columns.items()}
    settings = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 9, "global_batch_size": len(rows)}
    return tu.get_tensordict(
        tensors, {**settings, "use_remove_padding": False, "temperature": 0.8, "calculate_entropy": True}
    )


def run_engine(folder):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import ActorConfig, FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.utils.losses import ppo_loss
    from verl.workers.utils.padding import no_padding_2_padding

    from verl_ext.cpu.engine import CpuEngine

    engine = CpuEngine(
        HFModelConfig(path=str(folder), override_config={"attn_implementation": "sdpa"}),
        FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision={"param_dtype": "fp32"}),
        FSDPOptimizerConfig(total_training_steps=1),
        CheckpointConfig(),
    )
    engine.initialize()
    actor = ActorConfig(strategy="fsdp2", rollout_n=6, ppo_micro_batch_size_per_gpu=9, entropy_coeff=0.1)
    with engine.eval_mode():
        outputs = engine.infer_batch(batch())["model_output"]
    results = {name: no_padding_2_padding(values, batch()) for name, values in outputs.items()}
    tokens = []
    engine.module.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    with engine.train_mode():
        losses = engine.forward_backward_batch(batch(), partial(ppo_loss, config=actor))["loss"]
        results |= {name: each.grad.full_tensor().clone() for name, each in engine.module.named_parameters()}
    return {**results, "loss": torch.tensor(losses), "tokens": sum(tokens)}


def main(folder):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    from verl_ext.commands.demo.model import byte_tokenizer
    from verl_ext.cpu import engine

    torch.manual_seed(0)
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    sizes = dict(hidden_size=64, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    Qwen3ForCausalLM(Qwen3Config(vocab_size=259, num_hidden_layers=2, **sizes)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    stock = run_engine(folder)
    engine.MIN_TREE_PARAMETERS = 0
    torch.save([stock, run_engine(folder)], folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
