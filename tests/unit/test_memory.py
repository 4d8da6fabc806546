"""Prompt memory, in the core."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from bench_pass_counts import play, read_counts

from verl_ext.choices import configure
from verl_ext.config import PromptsConfig
from verl_ext.core.prompts.keys import prompt_key
from verl_ext.core.prompts.memory import PromptMemory
from verl_ext.core.prompts.queue import PromptQueue
from verl_ext.core.prompts.results import Result, Results
from verl_ext.core.records import Bucket, Episode, Group, Prompt, Request, Row, Setup
from verl_ext.errors import ExtError
from verl_ext.io.memory_file import read_results, read_seed, write_results

PASS_COUNTS = Path(__file__).parents[3] / "shared" / "data" / "pass-counts" / "passes.jsonl"
KEY, OTHER = (prompt_key({"raw_prompt": text}) for text in "ab")
LINE = f'{{"key": "{KEY}", "passes": 0, "failures": 8}}'


def group(scores, key=KEY, tokens=10, **request):
    episodes = [Episode("u", [Row("r", tokens, tokens)], 0, each, each >= 0.5) for each in scores]
    return Group(Request("u", 0, 8, key=key, **request), episodes)


LONG = {"rest_below": 0.1, "max_rest": 6}


def rest_after(*groups, **settings):
    """The most turns in a row that the prompt sits out."""
    memory = PromptMemory(PromptsConfig(**settings))
    memory.observe(groups)
    turns = itertools.groupby(not memory.admit(KEY) for _ in range(500))
    return max(len(list(run)) * sits_out for sits_out, run in turns)


@pytest.mark.parametrize(("passes", "rests"), [(0, [0, 1]), (1, [0, 0]), (4, [0, 0]), (7, [0, 0]), (8, [0, 1])])
def test_a_prompt_rests_only_after_two_groups_without_signal(passes, rests):
    assert [rest_after(*[group([1] * passes + [0] * (8 - passes))] * times) for times in (1, 2)] == rests


def test_the_defaults_are_autos():
    assert configure("none", {"prompts.enable": True}).prompts == configure("auto").prompts


@pytest.mark.parametrize("most", [0, 1, 6])
def test_no_prompt_is_shut_out_for_good(most):
    assert rest_after(*[group([0] * 8)] * 50, rest_below=0.1, max_rest=most) == most


def test_of_two_prompts_with_equal_results_the_longer_rests_longer():
    def rest(own, other):
        return rest_after(group([0] * 8, tokens=own), group([0] * 8, OTHER, other), rest_below=0.04, max_rest=6)

    assert rest(10, 30) < rest(20, 20) < rest(30, 10)


def test_a_prompt_that_passes_half_the_time_never_rests_however_long_it_is():
    assert rest_after(group([0, 1] * 4, tokens=16_000), *[group([0] * 8, OTHER)] * 99, **LONG) == 0


def test_scores_that_differ_are_signal_even_if_every_rollout_passes():
    assert rest_after(group([1, 0.9] * 4), **LONG) == 0


def test_a_group_with_a_crash_is_not_remembered():
    assert rest_after(group([0] * 7), **LONG) == 0
    assert rest_after(group([0] * 8), **LONG) > rest_after(group([0] * 8, bucket=Bucket.HARD), **LONG) == 0


def resting_queue(size, batch, **settings):
    """Every prompt of the dataset rests. Also returns its dataloader, and how many prompts that has given out."""
    memory, turns = PromptMemory(PromptsConfig(**settings)), []
    for number in range(size):
        memory.results[prompt_key({"raw_prompt": number})] = Result(0, 26, 0)

    def fetch():
        turns.append(len(turns))
        return [Prompt(str(turns[-1]), {"raw_prompt": turns[-1] % size}, 8)]

    return PromptQueue(Setup(batch, 8), True, memory), fetch, turns


@pytest.mark.parametrize("settings", [{}, {"rest_below": 0.25, "max_rest": 1000}])
def test_where_every_prompt_rests_a_batch_takes_a_few_batches_of_turns(settings):
    queue, fetch, turns = resting_queue(5000, 128, **settings)
    assert len(queue.send([], 128, fetch)) == 128 and len(turns) < 5 * 128


@pytest.mark.parametrize("at_a_time", [1, 8])
def test_no_prompt_comes_twice_in_a_batch_not_even_as_a_prefix_job(at_a_time):
    queue, fetch, _ = resting_queue(8, 8)
    job = (Prompt("job", {"raw_prompt": 0}, 8), Bucket.HARD, None)
    requests = [each for _ in range(8 // at_a_time) for each in queue.send([job][:at_a_time], at_a_time, fetch)]
    assert sorted(each.prompt.row["raw_prompt"] for each in requests) == list(range(8)) and requests[0].bucket


def test_a_dataset_with_fewer_different_prompts_than_a_batch_still_fills_it():
    queue, fetch, turns = resting_queue(1, 8)
    assert len(queue.send([], 8, fetch)) == 8 and len(turns) < 20 * 8


def test_in_every_epoch_the_pass_rate_is_the_datasets_even_as_the_policy_learns():
    rng, size, memory = np.random.default_rng(0), 3000, PromptMemory(PromptsConfig())
    queue, keys = PromptQueue(Setup(size, 8), False, memory), [prompt_key({"raw_prompt": n}) for n in range(size)]
    rates, flattered = rng.choice([0.0, 0.6], size), []
    for epoch in range(5):
        memory.begin(epoch)
        rates = np.maximum(rates, 0.3 * (epoch == 4))
        turns = [(key, rate, memory.admit(key)) for key, rate in zip(keys, rates, strict=True)]
        groups = [group(rng.binomial(1, rate, 8).tolist(), key, turns=sent) for key, rate, sent in turns if sent]
        memory.observe(groups)
        queue.settle(groups, set)
        assert queue.metrics()["unprefixed_pass_rate"] == pytest.approx(rates.mean(), abs=0.02)
        flattered.append(np.mean([each.count.rate for each in groups]) - rates.mean())
    assert max(flattered) > 0.15


def test_another_runs_results_count_as_one_group():
    memory = PromptMemory(PromptsConfig())
    memory.seed([(KEY, Result(6, 18, 100, rested=3)), (OTHER, Result(0, 0, 0))], 8)
    assert list(memory.results.items()) == [(KEY, Result(2, 6, 100, 0))]


@pytest.mark.skipif(not PASS_COUNTS.exists(), reason="needs the pass counts of One-Shot-RLVR's run")
@pytest.mark.parametrize(("epochs", "gain"), [(4, 1.04), (43, 1.15)])
def test_on_a_real_runs_pass_counts_each_rollout_gives_more_signal(epochs, gain):
    config = configure("none", {"prompts.enable": True}).prompts
    played = play(read_counts(PASS_COUNTS)[:, :epochs], config)
    assert played.gain >= gain and played.kept >= 0.97 and played.longest_rest <= config.max_rest


def test_a_million_prompts_take_under_200_mb():
    results = Results((f"{number << 100 | number:032x}", Result(1, 7, 9000)) for number in range(10**6))
    (table,) = vars(results).values()
    assert len(results) == 10**6
    assert sys.getsizeof(table) + sum(map(sys.getsizeof, itertools.chain(*table.items()))) < 200e6


def test_results_come_back_from_their_file_exactly(tmp_path):
    results = Results([(KEY, Result(1 / 3, 5.6, 12345.678, 9)), ("0" * 32, Result(0, 8, 0))])
    write_results(tmp_path / "memory", results)
    assert list(Results(read_results(tmp_path / "memory")).items()) == list(results.items())


@pytest.mark.parametrize("text", [LINE, f"\ufeff{LINE}\r\n\r\n", f' {LINE[:-1]}, "note": "é"}}\n'])
def test_a_file_is_read_however_an_editor_saved_it(tmp_path, text):
    (tmp_path / "memory").write_bytes(text.encode())
    assert list(read_seed(str(tmp_path / "memory"))) == [(KEY, Result(0, 8, 0))]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (LINE.encode("utf-16"), "not UTF-8"),
        (f"{LINE}\n{LINE[:20]}".encode(), "line 2: Invalid JSON"),
        (b'{"input": "a", "score": 1}', "key: Field required"),
        (LINE.replace(KEY, "7").encode(), "key: String should match"),
        *(
            (LINE.replace(": 8", f": {bad}").encode(), "failures: Input should")
            for bad in ("-1", "NaN", '"8"', "1e99", "true")
        ),
        (b"[" * 10**5, "line 1"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "memory").write_bytes(content)
    with pytest.raises(ExtError, match=cause):
        list(read_seed(str(tmp_path / "memory")))
