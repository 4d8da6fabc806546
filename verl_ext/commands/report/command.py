"""``verl-ext report``: a verdict and a table in the terminal, and one self-contained page."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

from verl_ext.commands.report import comparison, curves
from verl_ext.commands.report.advice import warnings_for
from verl_ext.commands.report.arms import default_baseline, load_arms
from verl_ext.commands.report.curves import Arms
from verl_ext.commands.report.plots import COST, figures
from verl_ext.commands.report.scores import AesWeights
from verl_ext.commands.report.verdict import describe_baseline, judge
from verl_ext.errors import ExtError
from verl_ext.io.files import check_page_name, write_text
from verl_ext.io.logs import resumed_at
from verl_ext.io.terminal import print_table, printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem; overflow-wrap: anywhere; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem 1rem; border-bottom: 1px solid #dde2e8; text-align: right; white-space: pre; }
th:first-child { text-align: left; font-weight: 400; padding-left: 0; }
.verdict { font-size: 1.1rem; max-width: 56rem; margin: .4rem 0; overflow-wrap: anywhere; }
.note { color: #566170; max-width: 50rem; }
.warning { background: #fff6e0; border-left: 4px solid #d99100; padding: .4rem .8rem; margin: .4rem 0; }
.warning { overflow-wrap: anywhere; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(22rem, 1fr)); gap: 1rem; }
figure { margin: 0; display: grid; align-content: space-between; }
figcaption { font-weight: 600; font-size: .85rem; } img { width: 100%; }
"""


@dataclass(frozen=True)
class Report:
    verdicts: list[tuple[str, str]]
    """Each arm's name, and its verdict."""
    rows: list[list[str]]
    note: str
    warnings: list[str]


def run_report(
    arguments: Sequence[str], out: Path, baseline: str | None, weights: AesWeights, target: float | None = None
) -> None:
    report = write_report(arguments, out, baseline, weights, target)
    print("\n".join(printable(f"{name}: {text}") for name, text in report.verdicts))
    print_table(report.rows)
    print("\n".join(map(printable, [report.note, *(f"Warning: {text}" for text in report.warnings), f"Page: {out}"])))


def write_report(
    arguments: Sequence[str], out: Path, baseline: str | None, weights: AesWeights, target: float | None = None
) -> Report:
    check_page_name(out)
    warnings: list[str] = []
    arms = load_arms(arguments, warnings)
    baseline = default_baseline(arms) if baseline is None else baseline
    if baseline not in arms:
        raise ExtError(f"--baseline {baseline} is none of the runs: {', '.join(arms)}.")
    benchmarks = curves.shared_benchmarks(arms)
    if target is not None and target > 1 and benchmarks and curves.are_accuracies(arms, benchmarks):
        raise ExtError(f"--target {target:g} is above 1, and the scores are accuracies. Write 45% as 0.45.")
    verdicts = [(name, each.text) for name, each in judge(arms, baseline, target).items()]
    verdicts.append((baseline, describe_baseline(arms, baseline)))
    note = (
        "Each run's scores are those of its best validation, as the mean ± standard deviation over seeds. The last "
        "ones leave out seeds that stopped short. Costs are averaged over the seeds whose smoothed curve reaches the "
        "target. "
    )
    if target is None:
        share = f"{curves.SHARE_OF_GAIN:.0%}"
        note += f"The target is {share} of the way to the peak that every full-length seed of {baseline} has. "
    note += "A verdict's range is a 95% interval."
    report = Report(verdicts, comparison.table(arms, baseline, weights, target), note, [*warnings, *_warnings(arms)])
    write_text(out, [_page(report, figures(arms, comparison.target_of(arms, baseline, target)))])
    return report


def _warnings(arms: Arms) -> Iterator[str]:
    shared = curves.shared_benchmarks(arms)
    for name, runs in arms.items():
        for index, run in enumerate(runs, start=1):
            found = list(warnings_for(run))
            if shared and (others := curves.benchmarks_of(run).difference(shared)):
                found.append(f"Not every run has {', '.join(sorted(others))}, so the scores leave that out.")
            if shared and all(curves.length(values, shared) is None for values in run.values()):
                found.append(
                    "Its log has no validation lengths or crashes, so it has no AES. Any choice of +ext= logs them."
                )
            if first := resumed_at(run):
                found.append(f"Its log starts at step {first} of a resumed run. Add the run's earlier logs.")
            steps = range(first or 1, max(run) + 1)
            if missing := [step for step in steps if "timing_s/step" not in run.get(step, ())]:
                found.append(f"{len(missing)} of its {len(steps)} steps have no timing, from step {missing[0]} on.")
            yield from (f"{name}{f', run {index}' if len(runs) > 1 else ''}: {text}" for text in found)
    if not shared:
        yield "The runs share no validation benchmark, so accuracy is not compared. Set trainer.test_freq."


def _page(report: Report, images: Iterable[tuple[str, str, bytes]]) -> str:
    def cells(row: list[str], tag: str) -> str:
        return f"<tr><th>{escape(row[0])}</th>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row[1:])}</tr>"

    sections = {}
    for section, members in groupby(images, key=lambda image: image[0]):
        shown = (
            f"<figure><figcaption>{title}</figcaption>"
            f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}"></figure>'
            for _, title, png in members
        )
        sections[section] = f'<h2>{escape(section)}</h2><div class="figures">{"".join(shown)}</div>'
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """,
        f"""style-src 'unsafe-inline'"><title>verl-ext report</title><style>{_STYLE}</style><h1>verl-ext report</h1>""",
        *(f'<p class="verdict"><b>{escape(name)}</b>: {escape(text)}</p>' for name, text in report.verdicts),
        *(f'<p class="warning">{escape(text)}</p>' for text in report.warnings),
        sections.pop(COST, ""),
        f'<h2>The runs side by side</h2><div class="scroll"><table>{cells(report.rows[0], "th")}',
        *(cells(row, "td") for row in report.rows[1:]),
        "</table></div>",
        f'<p class="note">{escape(report.note)} In the plots, the target is dotted and bands span the seeds.</p>',
    ]
    return "\n".join([*parts, *sections.values(), "</html>"])
