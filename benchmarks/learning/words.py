"""``words``: SmolLM2-135M-Instruct on the word problems of examples/word_problems.py. It uses a GPU if there is one.

A reply passes if it ends by itself, and its last number is the answer. A batch is one sequence for the model, in which
the worked examples stand once and each question stands once, and a mask lets a token see only its own episode.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from learning.samples import Sample
from verl_ext.core.prefix.cuts import Prefix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[2] / "examples" / "word_problems.jinja"
MOST_TOKENS, HELD_OUT_SAMPLES = 16, 4
_ALL = -1


def is_right(reply: str, answer: int) -> bool:
    numbers = re.findall(r"(?:(?<![\w)] )(?<![\w)])-)?\d+(?:\.\d+)?", reply)
    return bool(numbers) and float(numbers[-1]) == answer


class Sheet:
    """Tokens in the order in which the model reads them. Each belongs to one question and one reply, or to all."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache, self._read = model, None, 0
        self._cells: list[tuple[int, int, int, int]] = []

    def add(self, tokens: Sequence[int], position: int, question: int = _ALL, reply: int = _ALL) -> int:
        """Returns the place of the last one."""
        self._cells += [(token, position + offset, question, reply) for offset, token in enumerate(tokens)]
        return len(self._cells) - 1

    def log_probs(self, places: Sequence[int]) -> torch.Tensor:
        """Of the token after each of these, which must have been added since the last call."""
        device, start, self._read = self._model.device, self._read, len(self._cells)
        new = torch.tensor(self._cells[start:], device=device).T
        self._known = torch.cat([self._known, new], dim=1) if start else new
        sees = self._known[1] <= new[1, :, None]
        for owner in (2, 3):
            sees &= (self._known[owner] == _ALL) | (self._known[owner] == new[owner, :, None])
        output = self._model(
            input_ids=new[:1],
            position_ids=new[1:2],
            attention_mask=sees[None, None],
            past_key_values=self._cache,
            use_cache=not torch.is_grad_enabled(),
            logits_to_keep=torch.tensor(places, device=device) - start,
        )
        self._cache = output.past_key_values
        return output.logits[0].float().log_softmax(-1)


@functools.cache
def _load(folder: Path, model: str) -> tuple[Any, list[list[int]], list[int], int]:
    """The tokenizer, every problem's prompt and answer, and how many come first, to train on."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    sides = [(folder / f"{side}.jsonl").read_text().splitlines() for side in ("train", "test")]
    rows = [json.loads(line) for lines in sides for line in lines]
    chats = [[{"role": "user", "content": row["problem"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, chat_template=TEMPLATE.read_text(), add_generation_prompt=True)
    return tokenizer, prompts["input_ids"], [row["answer"] for row in rows], len(sides[0])


class Words:
    def __init__(self, folder: Path, seed: int, model: str = MODEL) -> None:
        """``folder`` has the train.jsonl and test.jsonl that examples/word_problems.py writes."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
        self._tokenizer, self._prompts, self._answers, self.problems = _load(folder, model)
        self._shared = [len(set(each)) > 1 for each in zip(*self._prompts, strict=False)].index(True)
        self._generator = torch.Generator(device).manual_seed(seed)
        self._autocast = functools.partial(torch.autocast, device, torch.bfloat16, enabled=device == "cuda")

    def _new_sheet(self) -> Sheet:
        sheet = Sheet(self.model)
        sheet.add(self._prompts[0][: self._shared], 0)
        return sheet

    @torch.no_grad()
    def roll(self, starts: Sequence[tuple[int, Prefix]], size: int) -> list[list[Sample]]:
        sheet, rows, tips = self._new_sheet(), [], {}
        for question, (problem, prefix) in enumerate(starts):
            given = self._prompts[problem] + prefix.opening
            tip = sheet.add(given[self._shared :], self._shared, question)
            tips |= dict.fromkeys(range(len(rows), len(rows) + size), tip)
            rows += [(problem, list(given), []) for _ in range(size)]
        with self._autocast():
            while tips:
                log_probs = sheet.log_probs(list(tips.values()))
                chosen = torch.multinomial(log_probs.exp(), 1, generator=self._generator)
                drawn, tips = zip(tips, chosen.tolist(), log_probs.gather(1, chosen).tolist(), strict=True), {}
                for row, (token,), (log_prob,) in drawn:
                    problem, tokens, logs = rows[row]
                    tokens.append(token)
                    logs.append(log_prob)
                    if (
                        token != self._tokenizer.eos_token_id
                        and len(tokens) - len(self._prompts[problem]) < MOST_TOKENS
                    ):
                        tips[row] = sheet.add([token], len(tokens) - 1, row // size, row)
        samples = [self._sample(*row) for row in rows]
        return [samples[first : first + size] for first in range(0, len(samples), size)]

    def _sample(self, problem: int, tokens: list[int], log_probs: list[float]) -> Sample:
        start, end = len(self._prompts[problem]), len(tokens)
        has_ended = tokens[-1] == self._tokenizer.eos_token_id
        passed = has_ended and is_right(self._tokenizer.decode(tokens[start:-1]), self._answers[problem])
        return Sample(
            problem, tokens, [[start, end]], np.arange(end - len(log_probs), end), np.array(log_probs), passed
        )

    def log_probs(self, samples: Sequence[Sample]) -> torch.Tensor:
        sheet, tips, places, targets = self._new_sheet(), {}, [], []
        for row, each in enumerate(samples):
            ((start, end),) = each.turns
            if each.problem not in tips:
                tips[each.problem] = sheet.add(each.tokens[self._shared : start], self._shared, each.problem)
            last = sheet.add(each.tokens[start:-1], start, each.problem, row)
            places += [tips[each.problem], *range(last - (end - start) + 2, last + 1)][-len(each.live) :]
            targets += each.tokens[-len(each.live) :]
        with self._autocast():
            log_probs = sheet.log_probs(places)
        return log_probs.gather(1, torch.tensor(targets, device=log_probs.device)[:, None])[:, 0]

    def score(self) -> float:
        held_out = [(problem, Prefix()) for problem in range(self.problems, len(self._prompts))]
        return float(np.mean([[each.passed for each in group] for group in self.roll(held_out, HELD_OUT_SAMPLES)]))
