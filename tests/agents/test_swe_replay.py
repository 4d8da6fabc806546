"""The SWE agent under a scripted policy, in real sandboxes."""

import asyncio
import re

import pyarrow.parquet
import pytest
from harness import repos
from harness.episodes import TOKENIZER, Bench, following, trace_of, trajectory_of

from verl_ext.core.prefix.cuts import Prefix
from verl_ext.plugin.driver.validation import WholeValidation
from verl_ext.tasks.swe import tools, workspace
from verl_ext.tasks.swe.failures import SandboxError

TREE = (
    "find /testbed /tmp -path /testbed/.git -prune -o -printf '%p %y %m %l\\n' | sort; "
    "find /testbed /tmp -path /testbed/.git -prune -o -type f -print | sort | xargs sha256sum"
)


@pytest.fixture
def executed(monkeypatch):
    """Every tool call that really runs, with the file tree just before it."""
    calls, original = [], tools.call

    def call(sandbox, name, arguments):
        before = sandbox.run(TREE, 30, 10**5).output
        observation = original(sandbox, name, arguments)
        calls.append((arguments, before))
        return observation

    monkeypatch.setattr(tools, "call", call)
    return calls


@pytest.fixture
def ungraded(monkeypatch):
    monkeypatch.setattr(workspace, "grade", lambda *_: False)


def first_turns(output, count):
    trajectory = trajectory_of(output)
    return Prefix(trajectory.turns[:count], trajectory.observations[:count])


def run_group(bench, task, policies, prefix=None):
    async def group():
        info = {"swe": task.model_dump_json()}
        episodes = (bench.episode("verl_ext_swe", policy, "Mend it.", prefix, extra_info=info) for policy in policies)
        return await asyncio.gather(*episodes, return_exceptions=True)

    return [each if isinstance(each, BaseException) else each[0] for each in asyncio.run(group())]


@pytest.mark.parametrize("name", repos.BUGS)
def test_the_tree_after_k_replayed_turns_is_the_originals_and_the_episode_goes_on_to_pass(
    backend, make_task, name, executed, request
):
    if name != "median" and not request.config.getoption("--slow"):
        pytest.skip("one repository shows it: give --slow")
    bench, task, turns = Bench(f"ext.swe.backend={backend}"), make_task(name), repos.mending_turns(name)
    policy = following([*turns[:-1], repos.call("bash", command="true"), turns[-1]])
    (original,) = run_group(bench, task, [policy])
    trees = [tree for _, tree in executed]
    assert original.reward_score == 1 and len(set(trees)) == len(trees) == 5
    for k in range(1, 5):
        executed.clear()
        (output,) = run_group(bench, task, [policy], first_turns(original, k))
        assert executed[k][1] == trees[k]  # seen in the episode's own copy
        assert (output.reward_score, trace_of(output).divergences, output.response_mask[0]) == (1, 0, 0)


@pytest.mark.parametrize("clone", [True, False])
def test_siblings_start_from_the_same_tree_and_never_see_each_others_files(
    backend, make_task, clone, executed, ungraded
):
    bench, task = Bench(f"ext.swe.backend={backend}", f"ext.swe.clone_prefix={clone}"), make_task()
    turns = repos.mending_turns("median")
    (original,) = run_group(bench, task, [following(turns)])
    tree = executed[3][1]
    executed.clear()

    def sibling(index):
        write = repos.call(
            "bash", command=f"echo by-{index} >> notes/log; echo by-{index} > /tmp/mine; echo by-{index} > ~/mine"
        )
        return following([*turns[:3], write, repos.call("bash", command="cat notes/log /tmp/mine ~/mine"), "Done."])

    outputs = run_group(bench, task, map(sibling, range(3)), first_turns(original, 3))
    assert [before for arguments, before in executed if "echo by-" in str(arguments)] == [tree] * 3
    assert len(executed) == 3 * (1 if clone else 3) + 2 * 3
    for index, output in enumerate(outputs):
        assert "one\ntwo\n" + f"by-{index}\n" * 3 + "\n[exit status 0]" in TOKENIZER.decode(output.response_ids)


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_if_copying_fails_the_prefix_is_executed_again(make_task, executed, monkeypatch):
    def fail(source):
        raise SandboxError("no space left")

    bench, policy = Bench(), following(repos.mending_turns("median"))
    (original,) = run_group(bench, make_task(), [policy])
    monkeypatch.setattr("verl_ext.tasks.swe.sandbox.base.Sandbox.copy", fail)
    assert [each.reward_score for each in run_group(bench, make_task(), [policy] * 2, first_turns(original, 3))] == [
        1,
        1,
    ]


def test_bad_commands_end_in_bounded_time_while_the_other_episodes_go_on(backend, make_task):
    bench = Bench(f"ext.swe.backend={backend}", "ext.swe.command_timeout=4", "ext.swe.max_output_bytes=400")
    commands = {
        "echo before; setsid sleep 987 & sleep 987": "before\n\n[killed after 4 seconds]",
        "yes": "[... output cut ...]",
        "kill -9 $$": "[exit status 137]",
        "setsid sleep 987 & echo started": "started\n\n[exit status 0]",
    }
    mend = repos.mending_turns("median")
    policies = [following([repos.call("bash", command=command), *mend]) for command in commands]
    for output, expected in zip(run_group(bench, make_task(), policies), commands.values(), strict=True):
        assert expected in TOKENIZER.decode(output.response_ids)
        assert len(output.response_ids) < 2000
        assert output.reward_score == 1


def test_a_sandbox_that_fails_to_start_is_an_error_and_not_a_failed_task(backend, make_task):
    bench = Bench(f"ext.swe.backend={backend}", "ext.swe.read_only=[/no/such/folder]")
    task = make_task(**({"image": "/no/such/folder"} if backend == "apptainer" else {}))
    for outcome in run_group(bench, task, [following(repos.mending_turns("median")), following(["I give up."])]):
        assert isinstance(outcome, SandboxError) and "/no/such/folder" in str(outcome)


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_a_cancelled_episode_cleans_up(make_task):
    async def cancel():
        policy, info = following([repos.call("bash", command="sleep 987")]), {"swe": make_task().model_dump_json()}
        await asyncio.wait_for(bench.episode("verl_ext_swe", policy, "Mend it.", extra_info=info), timeout=1)

    bench = Bench("ext.swe.command_timeout=2")
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(cancel())


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_a_long_problem_loses_its_middle_and_not_the_tools(make_task, monkeypatch, ungraded):
    tools_first = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    monkeypatch.setattr(TOKENIZER, "chat_template", tools_first + TOKENIZER.chat_template)

    def prompt(problem, limit):
        bench, info = Bench(f"data.max_prompt_length={limit}"), {"swe": make_task().model_dump_json()}
        return bench.run("verl_ext_swe", following(["Done."]), problem, extra_info=info)[0].prompt_ids

    problem = f"First. {'é' * 100} Last."
    whole = prompt(problem, 1000)
    assert problem in TOKENIZER.decode(whole) and prompt(problem, len(whole)) == whole
    cut = prompt(problem, len(whole) - 1)
    assert len(whole) - 3 <= len(cut) < len(whole)
    assert re.fullmatch(r"Run a command.*uFirst\. é+\n\[\.\.\.\]\né+ Last\..*", TOKENIZER.decode(cut), re.DOTALL)
    with pytest.raises(SandboxError, match="leaves no room"):
        prompt(problem, 100)


def test_validation_keeps_long_swe_problems_and_still_drops_other_long_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    kinds = [("verl_ext_swe", 99), ("other", 99), ("other", 1), ("verl_ext_swe", 1)]
    rows = [{"agent_name": name, "prompt": [{"role": "user", "content": "x" * size}]} for name, size in kinds]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    data = [f"train_files={file}", f"val_files={file}", "train_batch_size=1", "max_prompt_length=20"]
    data += ["filter_overlong_prompts=true", "filter_overlong_prompts_workers=null", "dataloader_num_workers=0"]
    monkeypatch.setattr(WholeValidation, "__abstractmethods__", frozenset())
    trainer = object.__new__(WholeValidation)
    trainer.config, trainer.tokenizer = Bench(*(f"data.{each}" for each in data)).config, TOKENIZER
    trainer.processor, trainer.trainer_mode, trainer.parameter_sync_step = None, "sync", 1
    trainer._init_dataloader()
    assert trainer.val_dataset.dataframe.to_list() == [rows[0], rows[2], rows[3]]
    assert trainer.train_dataset.dataframe.to_list() == rows[2:]
