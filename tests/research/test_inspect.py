import base64
import html
import json
import random
import re
import zlib
from collections import Counter

import pytest
from harness.dumps import MARKUP, rows_of, small_run, write

from verl_ext.cli import main


@pytest.fixture
def dumps(tmp_path):
    return small_run(tmp_path / "dumps")


class Page:
    def __init__(self, folder, *options):
        self.path = folder.parent / "page.html"
        assert main(["inspect", str(folder), "--out", str(self.path), *options]) == 0
        index, groups, _ = re.findall("<script.*?>(.*?)</script>", text := self.path.read_text(), re.DOTALL)
        self.index, self.listed = json.loads(index), json.loads(groups)
        self.groups = {group["uid"]: group for group in self.listed}
        self.notes = html.unescape(re.search('id="notes".*?>(.*?)</p>', text)[1])


def unpack(text):
    return zlib.decompress(base64.b64decode(text)).decode()


def test_the_page_holds_what_happened_to_each_rollout(dumps):
    page = Page(dumps)
    assert list(page.groups) == ["a_1", "b", "c", "d", "e"] and "all 5 groups of 3 steps" in page.notes
    assert [group["outcome"] for group in page.groups.values()] == ["mixed", "failed", "mixed", "passed", "mixed"]
    prompts = json.loads(unpack(page.index["prompts"]))
    questions = [prompts[group["prompt"]]["text"].split("\n")[3] for group in page.groups.values()]
    assert questions == [f"A {MARKUP}", "B", f"A {MARKUP}", "D", f"A {MARKUP}"] and len(prompts) == 3
    child = page.groups["c"]
    assert unpack(child["rows"][1]["output"]) == f"{MARKUP}new 1" and child["rows"][1]["replays"] == [[10, 3]]
    assert child["parent"] == page.groups["a_1"]["rows"][0]["uid"]
    totals = {"step": 2, "groups": 2, "rows": 8, "prefixed": 1, "left_out": 2, "mixed": 1, "passed": 1}
    assert page.index["steps"][1] == totals and page.index["steps"][2]["replayed"] == 2


def test_chosen_steps_bring_their_parents_and_a_prompt_its_history(dumps):
    assert list(Page(dumps, "--steps", "2").groups) == ["a_1", "c", "d"]
    assert list(Page(dumps, "--prompt", "A </script>").groups) == ["a_1", "c", "e"]
    assert list(Page(dumps, "--prompt", "d_2_0").groups) == ["d"]


def test_large_dumps_are_sampled_by_whole_prompts_and_the_page_says_so(tmp_path):
    rng = random.Random(0)
    for step in range(1, 5):
        groups = (rows_of(step, f"{step}-{n}", f"P{n}", 1, rng.randbytes(3000).hex()) for n in range(50))
        write(tmp_path / "dumps", step, *groups)
    page = Page(tmp_path / "dumps", "--megabytes", "1")
    visits = sorted(Counter(group["prompt"] for group in page.listed).values())
    assert 0.8e6 < page.path.stat().st_size < 1.05e6 and set(visits[1:]) == {4}
    assert all(len(group["rows"]) == 4 for group in page.groups.values())
    assert f"{len(page.groups)} of the 200 groups" in page.notes
    assert f"leaves out {800 - 4 * len(page.groups)} of 800 rollouts" in page.notes
    assert [each["rows"] for each in page.index["steps"]] == [200] * 4


def test_stock_dumps_without_uids_and_with_a_cut_line(tmp_path):
    rows = [{"input": "ab"[index % 2], "output": "é", "score": [1, "0", float("nan")][index % 3]} for index in range(7)]
    (tmp_path / "dumps").mkdir()
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode()
    (tmp_path / "dumps" / "3.jsonl").write_bytes(text[: text.rindex("é".encode()) + 1])
    page = Page(tmp_path / "dumps")
    verdicts = [[row.get("passed") for row in group["rows"]] for group in page.listed]
    assert verdicts == [[True, None, False], [False, True, None]] and page.index["steps"][0]["step"] == 3
    assert "no ext field" in page.notes and "Skipped 1 cut-off line" in page.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--steps", "40-50"], "no rollouts that --steps"), (["--out", "1.jsonl"], "must end in .html")],
)
def test_bad_options_are_named(dumps, options, message, capsys):
    assert main(["inspect", str(dumps), *options]) == 1 and message in capsys.readouterr().err
