"""The pages of ``inspect`` and ``report`` in Chromium. Whatever a page writes to the console fails its test."""

import csv
import json
import shutil

import pytest
from harness.browser import Browser
from harness.dumps import MARKUP, long_episode, rows_of, small_run, write
from selenium.webdriver import Keys

from verl_ext.cli import main
from verl_ext.commands.report import plots

OPENING = "You are a careful engineer, and you follow each of these rules. " * 30


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.check_console()


@pytest.fixture
def show(browser, tmp_path):
    """Makes a page, and opens it."""

    def show(*command, view=""):
        assert main([*map(str, command), "--out", str(tmp_path / "page.html")]) == 0
        browser.open(tmp_path / "page.html", view)

    return show


@pytest.fixture
def dumps(tmp_path):
    return small_run(tmp_path / "dumps")


def choose(browser, name, value):
    browser.click(f'#{name} [value="{value}"]')


def filters(browser):
    return browser.each("#controls :is(select, input)", "node.value")


def chosen(browser):
    (uid,) = browser.each(".chosen", "node.dataset.row")
    return uid


def test_an_error_in_a_page_fails_its_test(browser, tmp_path):
    (tmp_path / "page.html").write_text("<script>missing()</script>")
    with pytest.raises(AssertionError, match="missing is not defined"):
        browser.open(tmp_path / "page.html")


def test_markup_stays_text_and_the_parent_is_one_link_away(browser, show, dumps):
    show("inspect", dumps, view="#step=2&bucket=hard")
    assert browser.texts(".title") == [f"A {MARKUP}"] and browser.text(".chosen .prefix") == MARKUP
    browser.click(".parent")
    assert browser.text("h2") == "Step 1: 1 of 4 passed" and chosen(browser) == "a_1_0_0"
    assert browser.text(".chosen .prefix") == MARKUP and browser.text(".chosen pre") == f"{MARKUP}old 0"
    assert browser.each(".chosen .cut", "node.dataset.label") == ["cut here for step 2"]
    assert browser.driver.title == "verl-ext inspect" and not browser.texts("img")


def test_find_takes_all_words_of_the_prompts_in_all_steps(browser, show, tmp_path):
    tasks = ["Mend the median of an even list.", "List the even primes.", "Mend the parser."]
    for step, task in enumerate(tasks, start=1):
        write(tmp_path / "dumps", step, rows_of(step, f"group{step}", f"{OPENING}{task} {OPENING}", 1))
    show("inspect", tmp_path / "dumps")
    for words, steps in {
        "LIST even": [1, 2],
        "parser mend": [3],
        '"even list"': [1],
        "group2_1": [2],
        "xyz": [],
    }.items():
        browser.type("#find", f"{Keys.CONTROL}a{Keys.NULL}{words}")
        assert browser.texts("nav .tag") == [f"step {step}" for step in steps]
    browser.type("#find", f"{Keys.CONTROL}a{Keys.NULL}mend")
    choose(browser, "step", "3")
    assert len(browser.texts("nav a")) == 1


def test_a_title_shows_what_sets_its_prompt_apart(browser, show, tmp_path):
    """There are two templates, each with a long opening, and one task is posed in both."""
    prompts = [f"{OPENING}\nFix {name}." for name in ("median", "mean")]
    prompts += [f"Solve this. {OPENING}Fix {name}." for name in ("mode", "range")]
    prompts += [f"Be quick. {OPENING}\nFix {name}." for name in ("median", "sum")]
    write(tmp_path / "dumps", 1, *(rows_of(1, f"g{number}", each, 1) for number, each in enumerate(prompts)))
    show("inspect", tmp_path / "dumps")
    titles = browser.texts(".title")
    assert len(set(titles)) == 6 and titles[1] == "Fix mean."
    assert all(prompt.split()[-1] in title[:70] for prompt, title in zip(prompts, titles, strict=True))


def test_a_link_to_a_replay_opens_that_rollout_and_keeps_the_filters(browser, show, dumps):
    show("inspect", dumps, view="#step=2&outcome=mixed&find=brief")
    browser.click(".replay")
    assert chosen(browser) == "c_1_0" and filters(browser) == ["10", "replayed", "", "mixed", "brief"]
    browser.click("nav a")
    assert chosen(browser) == "a_1_0_0"
    browser.click("nav a:last-child")
    assert chosen(browser) == "c_1_0"
    browser.click(".history a:last-child")
    assert browser.text("h2").startswith("Step 10") and filters(browser) == ["10", "replayed", "", "mixed", "brief"]
    assert "The open group is outside these filters" in browser.text("nav p")


def test_a_link_holds_when_the_page_is_made_again_or_says_that_its_target_is_gone(browser, show, dumps):
    show("inspect", dumps, view="#step=2")
    browser.click("nav a:last-child")
    browser.click('[data-row="d_2_0"] summary')
    link = browser.view
    for options in (["--steps", "2"], ["--prompt", "D"]):
        show("inspect", dumps, *options, view=link)
        assert chosen(browser) == "d_2_0" and browser.find(".chosen pre").text == "text 2"
    show("inspect", dumps, "--steps", "10", view=link)
    assert browser.text("#totals") == "Step 2 is not on this page." and not browser.texts(".rollout")
    assert browser.text(".missing").endswith("is not on this page. To see it, make the page again with --steps 2.")


def test_under_steps_a_replay_that_is_not_on_the_page_is_said_to_be_so(browser, show, dumps):
    show("inspect", dumps, "--steps", "2")
    assert "replayed in step 10 (not on this page)" in browser.text("main") and not browser.texts(".replay")
    show("inspect", dumps, "--steps", "10", view="#which=replayed")
    assert browser.text("#totals").endswith("Replayed: 2 earlier rollouts, of which this page has 0.")


def test_links_hold_in_stock_dumps_without_uids(browser, show, tmp_path):
    def rows(*prompts):
        return [{"input": each, "output": f"{each} {n}", "score": n} for each in prompts for n in (0, 1)]

    write(tmp_path / "dumps", 2, rows("a", "b"))
    show("inspect", tmp_path / "dumps")
    browser.click("nav a:last-child")
    browser.click(".rollout:last-child summary")
    write(tmp_path / "dumps", 1, rows("c", "b"))
    show("inspect", tmp_path / "dumps", view=browser.view)
    assert browser.text(".chosen pre") == "b 1" and browser.text("h2").startswith("Step 2")


@pytest.mark.parametrize("left_out", [[], ["turn_chars"], ["ext"]], ids=["ours", "older", "stock"])
def test_a_long_episode_gets_the_window_in_turns_and_opens_at_the_cut(browser, show, tmp_path, left_out):
    def without(values):
        return {name: value for name, value in values.items() if name not in left_out}

    text, ext = long_episode()
    rows = [without(row | {"output": text}) for row in rows_of(1, "a", "A", 1, bucket="hard", **without(ext))]
    write(tmp_path / "dumps", 1, rows)
    show("inspect", tmp_path / "dumps")
    browser.click('[data-row="a_1_0"] summary > span')
    assert browser.each("article", "Math.min(node.offsetHeight / innerHeight, node.offsetWidth / innerWidth)")[0] > 0.9
    assert browser.texts("article .turn pre") == [text[start:end] for start, end in ext["turn_chars"]]
    assert len(browser.texts("article .tool")) == 39 and "".join(browser.texts("article section pre")) == text
    if "ext" not in left_out:
        assert "".join(browser.texts("article .prefix")) == text[: ext["prefix_chars"]]
        assert 0.4 < browser.each("article .cut", "node.getBoundingClientRect().top / innerHeight")[0] < 0.6
    browser.type("article", Keys.ESCAPE)
    assert not browser.find("#reader").is_displayed() and "row=" not in browser.view


def test_an_ungraded_episode_is_neither_a_pass_nor_a_failure(browser, show, tmp_path):
    groups = [list(rows_of(1, uid, uid, passes)) for uid, passes in (("a", 4), ("b", 0), ("c", 4))]
    for group in groups[:2]:
        group[3]["ext"]["passed"] = None
    write(tmp_path / "dumps", 1, *groups)
    show("inspect", tmp_path / "dumps")
    assert browser.texts("nav a .quiet") == ["3 of 3 passed, 1 ungraded", "0 of 3 passed, 1 ungraded", "4 of 4 passed"]
    assert browser.text("#totals").startswith("3 groups: 0 mixed, 0 all failed, 1 all passed, 2 with ungraded rollouts")
    assert browser.text("h2") == "Step 1: 3 of 3 passed, 1 ungraded" and "ungraded" in browser.text(".rollout.out")
    for outcome, titles in {"passed": ["c"], "failed": [], "ungraded": ["a", "b"]}.items():
        choose(browser, "outcome", outcome)
        assert browser.texts(".title") == titles


def write_log(path, scores, seconds=10):
    records = [{"val-core/a/acc/mean@1": score} for score in scores]
    for values in records[1:]:
        values |= {"timing_s/step": seconds, "timing_s/gen": 6, "timing_s/update_actor": 3}
    path.write_text("".join(json.dumps({"step": step, "data": each}) + "\n" for step, each in enumerate(records)))
    return path


def test_long_names_keep_what_differs_in_the_plots_and_the_table(browser, show, tmp_path, monkeypatch):
    names = [f"{start}-qwen3_14b_math-dapo_17k-lr_1e-{end}" for start, end in (("auto", 6), ("none", 6), ("none", 5))]
    figures, render = [], plots._render
    monkeypatch.setattr(plots, "_render", lambda axes, handles: figures.append(axes) or render(axes, handles))
    show("report", *(write_log(tmp_path / f"{name}.jsonl", [0.1, 0.2, 0.3]) for name in names))
    labels = ["auto-…1e-6", "none-…1e-6", "none-…1e-5"]
    assert [each.get_text().strip() for each in figures[0].figure.legends[0].texts] == labels
    assert [each.get_text() for each in figures[1].get_yticklabels()] == labels
    assert browser.texts("tr:first-child th")[1:] == names
    assert browser.each(".scroll", "node.scrollWidth - node.clientWidth") == [0]


def test_runs_that_differ_only_in_a_number_get_a_hint_that_works(browser, show, tmp_path):
    logs = [write_log(tmp_path / f"grpo_{number}.jsonl", [0.1, 0.2], 10 + number) for number in (1, 2, 3)]
    show("report", *logs)
    hint = browser.texts(".warning")[0]
    assert hint.startswith("grpo_1, grpo_2, grpo_3 differ only in a number") and "as grpo=PATH" in hint
    show("report", *(f"grpo={log}" for log in logs))
    assert browser.text("tr:nth-child(2) td") == "3" and "differ only" not in browser.text("body")


def test_a_single_run_gets_a_summary(browser, show, tmp_path):
    show("report", write_log(tmp_path / "run.jsonl", [0.1, 0.3, 0.5, 0.49]))
    assert browser.text(".verdict").startswith(
        "run: Its score went from 10.0% at step 0 to 49.0% at step 3, and was best with 50.0% at step 2. "
        "A step took 10.0 s (60% generation, 30% update)."
    )


def test_a_single_run_says_what_was_chosen_and_what_that_saved(browser, show, tmp_path):
    """Each update takes 1 s and 1 s for every 100 tokens, and the steps leave out 2,700 tokens in all."""
    with open(tmp_path / "run.jsonl", "w") as file:
        for step, tokens in enumerate(range(300, 900, 100), start=1):
            values = {"timing_s/step": 15, "timing_s/update_actor": 1 + tokens / 100, "ext/rows/skipped": 4}
            values |= {"perf/total_num_tokens": 1000, "ext/tokens/trained": tokens, "ext/tokens/scored": 1000}
            print(json.dumps({"step": step, "data": values}), file=file)
    show("report", tmp_path / "run.jsonl")
    assert "left rows out of the update in 6" in browser.text(".verdict") and "about 27 seconds" in browser.text(
        ".verdict"
    )


def test_a_real_agent_runs_rollouts_can_be_found_and_followed(browser, show, runs):
    folder = runs.agents.folder / "dumps"
    rows = {
        row["uid"]: row for path in folder.glob("*.jsonl") for row in map(json.loads, path.read_text().splitlines())
    }
    show("inspect", folder)
    browser.type("#find", "1 median")
    assert len(browser.texts("nav a")) == len({uid[:-4] for uid, row in rows.items() if "median 1" in row["input"]}) > 1

    def joined(selector):
        return "".join(browser.texts(f"article {selector}"))

    choose(browser, "bucket", "some")
    browser.click(".chosen summary > span")
    text, ext = rows[chosen(browser)]["output"], rows[chosen(browser)]["ext"]
    assert joined("section pre") == text and joined(".prefix") == text[: ext["prefix_chars"]] != ""
    assert browser.texts("article .turn pre") == [text[start:end] for start, end in ext["turn_chars"]]
    assert "<tool_call>" in joined(".turn") and "<tool_call>" not in joined(".tool") != ""
    browser.click("#reader .parent")
    assert chosen(browser) == ext["parent"] and joined("section pre") == rows[ext["parent"]]["output"]
    assert joined(".prefix") == text[: ext["prefix_chars"]] and filters(browser) == ["all", "", "some", "", "1 median"]

    with open(folder / "__replayed__" / "3.csv") as file:
        replayed = {row["uid"] for row in csv.DictReader(file)}
    show("inspect", folder, view="#step=3&which=replayed")
    assert chosen(browser) in replayed and len(browser.texts("nav a")) == len({uid[:-4] for uid in replayed})


def test_a_real_resumed_run_is_one_run_with_a_summary(browser, show, runs, tmp_path):
    """It goes on from the checkpoint of step 2, and is killed in step 4."""
    starts = runs.killed_in_generation.earlier, runs.killed_in_generation
    (logs := tmp_path / "resumed").mkdir()
    for number, run in enumerate(starts):
        shutil.copy(run.folder / "metrics.jsonl", logs / f"part-{number}.jsonl")
    show("report", logs)
    steps = [starts[0].metrics[1], starts[0].metrics[2], starts[1].metrics[3]]
    seconds, drawn = (sum(values[name] for values in steps) for name in ("timing_s/step", "ext/replay/drawn"))
    summary = browser.text(".verdict")
    assert f"A step took {seconds / 3:.1f} s" in summary and f"Replay added {drawn:.0f} rows" in summary
    assert browser.texts("td")[:2] == ["1", "3"] and "restarted at step 3" in browser.texts(".warning")[0]
    widths = browser.each("img", "node.naturalWidth")
    assert len(widths) >= 10 and all(widths)
