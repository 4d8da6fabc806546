"""Turns a source's rows into verl's, and accounts for every one."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from verl_ext.commands.prepare import account, golds, instructions, math_rows, overlap, swe_rows, writer
from verl_ext.commands.prepare.extra_info import other_columns
from verl_ext.errors import ExtError
from verl_ext.io.cells import has_lost_backslash, is_blank
from verl_ext.io.files import local_files
from verl_ext.io.formats import Row, column_key, is_unicode
from verl_ext.io.inputs import EVERY_SPLIT, read_rows, source_name
from verl_ext.tasks.math_gold import all_of, any_of
from verl_ext.tasks.swe import SWE_AGENT_NAME

_BATCH_ROWS = 1024
_LISTS = {"all": all_of, "any": any_of}
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    source: str
    out: Path
    name: str | None = None
    split: str | None = None
    subset: str | None = None
    problem_column: str | None = None
    answer_column: str | None = None
    instruction: str | None = None
    overlap_with: Sequence[str] = ()
    keep_duplicates: bool = False
    skip_bad_rows: bool = False
    lists: str | None = None
    """Whether a list of answers means "all" of them, or "any"."""
    choice_numbers: str | None = None
    """What a number means as the answer to a multiple-choice question: "from-0", "from-1" or "text"."""
    drop_column: Sequence[str] = ()
    check_all_golds: bool = False


@dataclass(slots=True)
class _Example:
    row: Row
    problem: str
    """Without any instruction."""
    prompt: list[dict[str, str]]
    gold: str
    extra_info: dict[str, str]
    source: str = ""
    is_task: bool = False


def prepare(options: Options) -> str:
    """Returns a report that accounts for every row."""
    return _Preparation(options).run()


def _batched(items: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(islice(items, _BATCH_ROWS)), [])


class _Preparation:
    def __init__(self, options: Options) -> None:
        self._options, self._ledger = options, account.Ledger()
        self._problem_column = options.problem_column and column_key(options.problem_column)
        self._answer_column = options.answer_column and column_key(options.answer_column)
        self._dropped = {column_key(each) for each in options.drop_column}
        self._name = source_name(options.source)
        self._notes, self._gold_check = account.Notes(), account.GoldCheck(options.check_all_golds)
        self._counts: Counter[str] = Counter()
        self._overlaps: Counter[str] = Counter()
        self._sources: Counter[str] = Counter()
        self._splits: Counter[str] = Counter()
        self._files: set[str] = set()
        self._columns: dict[str, Any] = {}
        self._unused_drops = set(self._dropped)
        self._first: dict[str, Any] = {}

    def run(self) -> str:
        options = self._options
        if options.out.is_dir():
            raise ExtError(f"--out {options.out} is a folder. Name a file.")
        inputs = (path for each in (options.source, *options.overlap_with) for path in local_files(each))
        if options.out.exists() and any(each.exists() and each.samefile(options.out) for each in inputs):
            raise ExtError(f"--out {options.out} is the input file, or lies among them. Name another, or delete it.")
        others = {each: overlap.ProblemSet(_batched(self._problems_in(each))) for each in options.overlap_with}
        examples = self._examples(self._rows(options.source, options.split, options.subset))
        batches = (self._records(batch, others) for batch in _batched(examples))
        writer.write(batches, options.out, options.source)
        return "\n".join(self._summary())

    def _rows(self, source: str, split: str | None, subset: str | None) -> Iterable[Row]:
        columns = (*math_rows.PROBLEM_COLUMNS, *math_rows.ANSWER_COLUMNS, swe_rows.PROBLEM_COLUMN)
        known = set(filter(None, (*columns, self._problem_column, self._answer_column)))
        rows = read_rows(source, known, split, subset, self._notes.add)
        return tqdm(rows, desc=Path(source).name, unit=" rows", delay=2, mininterval=1, leave=False, disable=None)

    def _problems_in(self, source: str) -> Iterator[str]:
        for row in self._rows(source, EVERY_SPLIT, None):
            try:
                if row.problem:
                    raise ValueError(row.problem)
                values = {name: value for name, value in row.values.items() if name not in self._dropped}
                column = self._problem_column if self._problem_column in values else None
                if swe_rows.PROBLEM_COLUMN in values and not column:
                    yield swe_rows.find_statement(values)
                else:
                    yield math_rows.find_question(values, column).text
            except ValueError as error:
                if not self._options.skip_bad_rows:
                    raise ExtError(f"{row.place}: {error}.") from None
                self._notes.add("Bad rows that were not searched for overlap", f"{row.place}: {error}")

    def _examples(self, rows: Iterable[Row]) -> Iterator[_Example]:
        options, kinds = self._options, set()
        for row in rows:
            self._files.add(row.file)
            try:
                example = self._convert(row)
            except (ValueError, RecursionError) as error:
                message = f"{row.place}: {error}."
                if not options.skip_bad_rows:
                    advice = "Nothing was written. To leave such rows out, add --skip-bad-rows."
                    raise ExtError(f"{message} {advice}") from None
                tqdm.write(message, file=sys.stderr)
                self._counts["bad rows"] += 1
                continue
            kinds.add(example.is_task)
            if len(kinds) > 1:
                raise ExtError(f"{options.source} mixes math problems and software tasks. Put them in separate files.")
            context = example.extra_info["swe"] if example.is_task else example.prompt[:-1]
            identity = f"{example.problem}\0{context}" if context else example.problem
            if not self._ledger.is_new(identity, example.gold, example.source, row):
                self._counts["duplicates"] += 1
                if not options.keep_duplicates:
                    continue
            yield example

    def _convert(self, row: Row) -> _Example:
        if row.problem:
            raise ValueError(row.problem)
        if self._dropped:
            self._unused_drops -= row.values.keys()
            row.values = {name: value for name, value in row.values.items() if name not in self._dropped}
        is_task = swe_rows.PROBLEM_COLUMN in row.values and not self._problem_column
        example = self._task(row) if is_task else self._math(row)
        own = row.values.get("data_source")
        example.source = self._options.name or (self._name if is_blank(own) else str(own).strip())
        texts = (message["role"] + message["content"] for message in example.prompt)
        if not all(map(is_unicode, (example.source, example.gold, *texts))):
            raise ValueError("has half of a character (a lone surrogate) in its prompt, answer or name")
        return example

    def _task(self, row: Row) -> _Example:
        statement, task = swe_rows.find_statement(row.values), swe_rows.find_task(row.values)
        for what, detail in swe_rows.doubts(row.values, task):
            self._notes.add(what, f"{row.place}: {detail}")
        instruction = swe_rows.INSTRUCTION if self._options.instruction is None else self._options.instruction
        prompt = [{"role": "user", "content": f"{statement}\n\n{instruction}".strip()}]
        return _Example(row, statement, prompt, "", {"swe": task.model_dump_json()}, is_task=True)

    def _math(self, row: Row) -> _Example:
        options, values, note = self._options, row.values, self._notes.add
        question = math_rows.find_question(values, self._problem_column, keep_request=options.instruction == "")
        if question.reply:
            values = {"reply": question.reply, **values}
        column, parts = math_rows.find_answer_parts(values, self._answer_column)
        answer, lists = values[column], options.lists or "all"
        if question.choices:
            parts = [question.choices.letter(each, options.choice_numbers) for each in parts]
        if len(parts) > 1 and not options.lists and golds.may_be_aliases(answer):
            raise ExtError(
                f"{row.place}: has several answers in {column} ({all_of(parts):.80}). Add --lists any if they are "
                "aliases, of which a response gives one, or --lists all if it must give them all. Nothing was written."
            )
        gold = parts[0] if len(parts) == 1 else _LISTS[lists](parts)

        if len(parts) > 1:
            note(f'Golds that are lists, taken as "{lists} of these"', f"{row.place}: {gold:.80}")
        elif isinstance(answer, str) and (doubt := golds.doubt(answer)):
            note(doubt, f"{row.place}: {answer:.80}" + f" is {gold:.80}" * (gold != answer))
        if has_lost_backslash(question.text):
            note("Problems that lost a backslash, and have a control character in its place", row.place)
        self._counts["requests"] += question.lost_request

        used = [*question.columns] if options.name else [*question.columns, "data_source"]
        if not golds.is_marked(answer):  # a worked solution says more than its gold
            used.append(column)
        extra = other_columns(values, used)
        content = f"{question.text}\n\n{self._request(question, row)}".strip()
        return _Example(row, question.text, [*question.earlier, {"role": "user", "content": content}], gold, extra)

    def _request(self, question: math_rows.Question, row: Row) -> str:
        """What follows the problem. By default that is nothing if the prompt asks for a form already."""
        instruction = self._options.instruction
        if instruction == "":
            return ""
        texts = [question.text, *(each["content"] for each in question.earlier if each["role"] == "system")]
        forms = list(map(instructions.requested_form, texts))
        if instruction is not None:
            if any(forms):
                self._notes.add("Prompts with a request of their own for the answer's form, beside yours", row.place)
            return instruction
        if "other" in forms:
            what = "Prompts that keep a request of their own for a form other than a box, which the reward must read"
            self._notes.add(what, row.place)
        if any(forms):
            return "Answer with the letter of your choice." if question.choices else ""
        return instructions.CHOICE_INSTRUCTION if question.choices else instructions.INSTRUCTION

    def _records(self, batch: list[_Example], others: dict[str, overlap.ProblemSet]) -> list[dict[str, Any]]:
        for problem in overlap.fingerprints([each.problem for each in batch]) if others else ():
            self._overlaps.update(name for name, problems in others.items() if problem in problems)
        self._sources.update(each.source for each in batch)
        self._splits.update(filter(None, (each.row.split for each in batch)))
        records = []
        for index, each in enumerate(batch, start=self._counts["written"]):
            record = {
                "data_source": each.source,
                "prompt": each.prompt,
                "reward_model": {"style": "rule", "ground_truth": each.gold},
                "extra_info": {"index": index, **each.extra_info},
            }
            if each.is_task:
                record["agent_name"] = SWE_AGENT_NAME
            else:
                self._gold_check.add(each.gold, each.row)
                self._columns.update(each.extra_info)
            records.append(record)
        self._counts["written"] += len(batch)
        self._first = self._first or records[0]
        return records

    def _summary(self) -> Iterator[str]:
        options, counts = self._options, self._counts
        yield f"Wrote {counts['written']:,} rows to {options.out}."
        if len(self._files) > 1:
            yield f"Read {len(self._files):,} files."
        if counts["duplicates"]:
            yield f"{'Kept' if options.keep_duplicates else 'Left out'} {counts['duplicates']:,} duplicates."
        if counts["bad rows"]:
            yield f"Left out {counts['bad rows']:,} bad rows."
        yield from (f"{self._overlaps[other]:,} of them are also in {other}." for other in options.overlap_with)
        yield from account.listing("data_source", [f"{name} ({count:,})" for name, count in self._sources.items()])
        if len(self._splits) > 1:
            splits = [f"{name} ({count:,})" for name, count in self._splits.items()]
            yield from account.listing("The rows are of several splits", splits)
        yield from account.listing("In extra_info, as text", sorted(self._columns))
        yield from account.listing("--drop-column found no such column", sorted(self._unused_drops))
        if counts["requests"]:
            yield f"Removed the problem's own request for the answer's form from {counts['requests']:,} rows read."
        for conflict in self._ledger.conflicts.values():
            self._notes.add("Problems with conflicting golds, each of which was written", conflict)
        yield from self._notes.lines()
        yield from self._gold_check.lines()
        yield from account.first_row(self._first)
