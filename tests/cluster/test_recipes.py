"""Every recipe composes over verl's real config, and passes ``verl-ext check``."""

import re
import subprocess
import sys

import pytest
import yaml
from harness import checking
from harness.checking import check as check_arguments  # noqa: F401
from learning.arms import ARMS
from omegaconf import OmegaConf

from verl_ext.choices import CHOICES, configure
from verl_ext.config import ExtConfig, parse_config
from verl_ext.core.auto import Auto
from verl_ext.plugin.checks import memory, preflight
from verl_ext.plugin.checks.model_sizes import read_sizes
from verl_ext.plugin.compose import compose
from verl_ext.plugin.settings import RESOLVER, read_ext

FOLDER = checking.RECIPES
RECIPES = sorted(path.stem for path in FOLDER.glob("*.yaml"))
MOE = "qwen3_30b_a3b_math"
ARITHMETIC = {"verl_ext_sum", "verl_ext_max", "verl_ext_split"}
MEGATRON = "actor_rollout_ref.actor.megatron"


@pytest.fixture
def check(check_arguments):  # noqa: F811
    return lambda name, *overrides: check_arguments(*overrides, *checking.recipe(name))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_passes_the_check_with_its_engine_and_reward(check, recipe):
    status, output = check(recipe)
    assert status == 0, output
    header = (FOLDER / f"{recipe}.yaml").read_text().splitlines()[0]
    nodes, ranks = re.search(r"(\d+) nodes? of 8.* DP(\d+);", header).groups()
    assert f"Engine: megatron on {8 * int(nodes)} GPUs, {ranks} data-parallel ranks; vllm" in output
    function = "pkg://verl_ext.tasks.math_reward" if recipe.endswith("math") else "default function"
    assert f"Reward: naive manager, {function}" in output
    assert "Auto: auto has not yet measured" in output and "Prompt memory: " in output
    assert "NOT CHECKED" not in output
    assert f"Length: up to {400 if recipe.endswith('math') else 410} steps" in output
    assert all("parquet (data." in line for line in output.splitlines() if line.startswith("Warning"))


@pytest.mark.parametrize("layout", sorted({path.stem for path in FOLDER.glob("layout/*.yaml")} - {"megatron"}))
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_passes_the_check_under_every_other_layout(check, recipe, layout):
    status, output = check(recipe, f"layout={layout}")
    assert status == 0 and "Engine: megatron" not in output, output


@pytest.mark.parametrize(
    ("choice", "methods"),
    [
        ("both", "replay and prefix sampling"),
        ("replay", "replay"),
        ("prefix", "prefix sampling"),
        ("none", "neither"),
        ("naive_replay", "replay"),
        ("fixed_ratio", "prefix sampling"),
        ("hard_only", "prefix sampling"),
    ],
)
def test_one_override_chooses_the_methods(check, choice, methods):
    assert f"Methods: {methods}\n" in check("qwen3_14b_swe", f"ext={choice}")[1]


def test_the_baselines_and_ablations_set_their_keys(check):
    def printed(choice):
        return check("qwen3_4b_math", f"ext={choice}", "--cfg=job", "--package=ext")[1]

    assert "tau_max: null\n priority_exponent: 0.0\n" in printed("naive_replay")
    assert "adaptive: false" in printed("fixed_ratio") and "sides: hard" in printed("hard_only")


def config_of(*overrides, name="qwen3_14b_math"):
    (config,) = compose([*checking.recipe(name), *overrides])
    return config


@pytest.mark.parametrize("choice", CHOICES)
def test_a_choice_means_the_same_in_a_recipe_as_outside_one(choice):
    assert read_ext(config_of(f"ext={choice}")) == configure(choice)


@pytest.mark.parametrize("recipe", RECIPES)
def test_none_is_stock_verl_in_every_recipe(recipe):
    assert read_ext(config_of("ext=none", name=recipe)) == ExtConfig()


@pytest.mark.parametrize("layout", sorted(path.stem for path in FOLDER.glob("layout/*.yaml")))
def test_one_key_sets_every_seed(layout):
    def seeds(section, prefix=""):
        for key, value in section.items():
            if isinstance(value, dict):
                yield from seeds(value, f"{prefix}{key}.")
            elif key.endswith("seed"):
                yield prefix + key, value

    found = dict(seeds(OmegaConf.to_container(config := config_of(f"layout={layout}", "seed=7"))))
    assert {"data.seed", "ext.seed", "actor_rollout_ref.rollout.seed"} < found.keys()
    assert {key: OmegaConf.select(config, key) for key in found} == dict.fromkeys(found, 7)


@pytest.mark.parametrize(("overrides", "folder"), [([], "auto"), (["seed=0"], "auto"), (["seed=2"], "auto-seed2")])
def test_only_another_seed_gets_another_folder(check, tmp_path, overrides, folder):
    assert f"starts in {tmp_path}/checkpoints/qwen3_4b_math-{folder}\n" in check("qwen3_4b_math", *overrides)[1]


ROLLOUT, REWARD = "actor_rollout_ref.rollout", "reward.reward_model"
ALLOCATION = ["trainer.nnodes=${verl_ext_trainer_share:6,4}", "trainer.n_gpus_per_node=4"]  # as the launcher gives it


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (6, 4)),
        ("trainer.nnodes=2", (2, 4)),
        ("trainer.n_gpus_per_node=2", (6, 2)),
        (f"{ROLLOUT}.nnodes=2", (4, 4)),
        (f"{ROLLOUT}.nnodes=6 trainer.n_gpus_per_node=2", (6, 2)),
        (f"{REWARD}.nnodes=1 {REWARD}.n_gpus_per_node=2", (6, 4)),
        (f"{REWARD}.nnodes=1 {REWARD}.n_gpus_per_node=2 {REWARD}.enable_resource_pool=true", (5, 4)),
        (f"distillation.enabled=true distillation.nnodes=1 distillation.n_gpus_per_node=4 {ROLLOUT}.nnodes=1", (4, 4)),
    ],
)
def test_the_trainer_gets_what_other_servers_leave_of_an_allocation(overrides, expected):
    trainer = config_of(*ALLOCATION, *overrides.split()).trainer
    assert (trainer.nnodes, trainer.n_gpus_per_node) == expected


def test_what_main_ppo_sends_to_ray_needs_only_the_resolvers_of_the_entry_point(monkeypatch):
    from verl.trainer import main_ppo

    sent = []
    monkeypatch.setattr(main_ppo, "run_ppo", lambda config, **_: sent.append(OmegaConf.to_yaml(config)))
    main_ppo.main(config_of(*ALLOCATION, "layout=fsdp", "seed=1"))
    assert set(re.findall(r"\$\{(verl_ext\w+)", sent[0])) == {RESOLVER, *ARITHMETIC}
    program = "import sys, verl_ext.plugin.entry, omegaconf as o; o.OmegaConf.resolve(o.OmegaConf.load(sys.stdin))"
    subprocess.run([sys.executable, "-c", program], input=sent[0], text=True, check=True)


@pytest.mark.parametrize(("arm", "overrides"), [("thin", "ext=thin"), ("auto_50", "ext.auto.generation_share=0.5")])
def test_a_tuned_choice_is_the_benchmarks_arm_of_that_name(check, arm, overrides):
    printed = yaml.safe_load(check("qwen3_4b_math", overrides, "--cfg=job", "--package=ext")[1])
    del printed["plugin"], printed["name"], printed["seed"]
    assert Auto(parse_config(printed)).settings().model_dump() == Auto(ARMS[arm].config(0)).settings().model_dump()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_manual_names_the_model_that_a_recipe_loads(recipe):
    model = yaml.safe_load((FOLDER / f"{recipe}.yaml").read_text())["actor_rollout_ref"]["model"]["path"]
    assert f"| `{recipe}` | `{model.removeprefix('Qwen/')}` |" in (FOLDER.parent / "docs" / "cluster.md").read_text()


@pytest.mark.parametrize(("recipe", "length"), [(MOE, 4096), *((recipe, 32768) for recipe in RECIPES)])
def test_one_override_sets_the_length_and_every_budget_follows(check, recipe, length):
    status, output = check(recipe, override := f"data.max_response_length={length}")
    assert status == 0, output
    config = config_of(override, name=recipe)
    job, row = config.actor_rollout_ref, config.data.max_prompt_length + length
    budgets = {job.actor.ppo_max_token_len_per_gpu, *(p.log_prob_max_token_len_per_gpu for p in (job.ref, job.rollout))}
    assert budgets == {max(18432, row // config.parallel.context)}
    # The base models have 32,768 positions, of which the prompt takes some.
    assert ("responses can be cut short" in output) == (length == 32768 and job.model.path.endswith("Base"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_recomputes_as_few_layers_as_leave_room_to_spare(recipe):
    config = config_of(name=recipe)
    model, room = read_sizes(config.actor_rollout_ref.model), (52 if recipe == MOE else 60) * memory.GB
    key = f"{memory.RECOMPUTE}_num_layers"

    def needs(**changes):
        return round(memory.training(memory.Job(config, model, changes)).total / memory.GB) * memory.GB

    fewer = OmegaConf.select(config, key) - 4
    assert needs() <= room and (fewer < 0 or needs(**{key: fewer}) > room)
    for length in (24576, 32768):
        config.data.max_response_length = length
        assert needs() <= room


def test_a_length_that_the_model_cannot_reach_is_refused_with_a_way_that_works(check):
    longer = ["data.max_response_length=38000", "parallel.context=2"]
    status, output = check("qwen3_14b_math", *longer)
    assert status == 1 and "32,768 positions" in output
    status, output = check("qwen3_14b_math", *longer, *re.findall(r"\+\+\S+=40048", output))
    assert status == 0 and "cut short" not in output, output


def test_the_recipe_that_lifts_the_models_positions_lifts_them_for_any_length():
    job = config_of("data.max_response_length=81920", name="qwen3_32b_swe").actor_rollout_ref
    for section in (job.model.override_config, job.rollout.engine_kwargs.vllm.hf_overrides):
        assert section.max_position_embeddings == 4096 + 81920


@pytest.mark.parametrize("choice", ["auto", "replay"])
def test_a_plus_before_ext_is_answered_with_the_remedy(check, choice):
    status, output = check("qwen3_14b_math", f"+ext={choice}")
    assert status == 1 and f"Leave the plus out: ext={choice}" in output


def test_stock_main_ppo_says_so_too(monkeypatch):
    from verl.trainer import main_ppo

    monkeypatch.setattr(sys, "argv", ["main_ppo", *checking.recipe("qwen3_14b_math"), "+ext=auto", "--cfg=job"])
    with pytest.raises(SystemExit, match="Leave the plus out: ext=auto"):
        main_ppo.main()


def test_experts_are_dealt_out_by_one_key_and_auto_leaves_rows_out_unless_the_router_has_a_loss():
    config = config_of("parallel.expert=16", name=MOE)
    for part in (config.actor_rollout_ref.actor, config.actor_rollout_ref.ref):
        assert (part.megatron.expert_model_parallel_size, part.megatron.expert_tensor_parallel_size) == (16, 1)
    assert preflight.check(config) == preflight.check(config_of()) and preflight.check(config).skip_zero_advantage
    balancing = f"+{MEGATRON}.override_transformer_config.moe_router_load_balancing_type=aux_loss"
    assert not preflight.check(config_of(balancing, name=MOE)).leaves_rows_out


def test_a_hand_worked_step(check):
    methods = ["ext=both", "ext.skip_zero_advantage=true", "ext.replay.ratio=0.3", "ext.replay.tau_max=2"]
    _, output = check("qwen3_14b_math", *methods)
    assert "Fresh rows: 1,024 a step (128 prompts x 8)" in output and "Optimizer steps: 4 a step" in output
    assert "512 fresh + 154 replayed + 6 padding rows; realised ratio 0.301" in output  # 32 cells of 21
    assert f"at most 3,072 rows and {3072 * (28 * 18432 + 40 * 16384):,} bytes" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.tensor=16", f"40 attention heads do not divide by {MEGATRON}.tensor_model_parallel_size=16"),
        ("parallel.tensor=5 trainer.nnodes=5", "8 KV heads do not divide"),
        ("parallel.pipeline=3 trainer.nnodes=3", "40 layers do not divide"),
        ("parallel.context=3", "32 GPUs do not divide"),
        ("parallel.rollout=16", "rollout.tensor_model_parallel_size=16"),
        ("trainer.nnodes=3", "256 rows of a mini-batch"),
        ("actor_rollout_ref.actor.loss_agg_mode=mean", "verl refuses this config"),
        ("seed=-1", "seed=-1"),
        (f"{' '.join(ALLOCATION)} {ROLLOUT}.nnodes=6", "The allocation has 24 GPUs, and separate rollout"),
        ("ext.replay.ratio=0", "ext.replay.ratio=0"),
        (
            f"ext=both parallel.context=2 +{MEGATRON}.override_transformer_config.calculate_per_token_loss=true",
            "Set it to False",
        ),
    ],
)
def test_the_check_refuses_by_name(check, overrides, message):
    status, output = check("qwen3_14b_math", *overrides.split())
    assert status == 1 and message in output
