"""``verl-ext report``: a table in the terminal, and one self-contained page."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

from verl_ext.analysis import comparison
from verl_ext.analysis.advice import warnings_for
from verl_ext.analysis.plots import figures
from verl_ext.analysis.scores import AesWeights
from verl_ext.analysis.terminal import print_table, printable
from verl_ext.errors import ExtError

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem; overflow-wrap: anywhere; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem 1rem; border-bottom: 1px solid #dde2e8; text-align: right; white-space: pre; }
th:first-child { text-align: left; font-weight: 400; padding-left: 0; }
.note { color: #566170; max-width: 50rem; }
.warning { background: #fff6e0; border-left: 4px solid #d99100; padding: .4rem .8rem; margin: .4rem 0; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1rem; }
figure { margin: 0; display: grid; align-content: space-between; }
figcaption { font-weight: 600; font-size: .85rem; } img { width: 100%; }
"""


def run_report(arguments: Sequence[str], out: Path, baseline: str | None, weights: AesWeights) -> None:
    arms = comparison.load_arms(arguments)
    baseline = next(iter(arms)) if baseline is None else baseline
    if baseline not in arms:
        raise ExtError(f"--baseline {baseline} is none of the runs: {', '.join(arms)}.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise ExtError(f"--out {out} must end in .html.")
    rows = comparison.table(arms, baseline, weights)
    warnings = [
        f"{name}{f', run {index}' if len(runs) > 1 else ''}: {text}"
        for name, runs in arms.items()
        for index, run in enumerate(runs, start=1)
        for text in warnings_for(run)
    ]
    if not comparison.shared_benchmarks(arms):
        warnings.append("The runs share no validation benchmark, so accuracy is not compared. Set trainer.test_freq.")
    note = (
        f"Each run is shown at its best validation, as the mean ± standard deviation over seeds. AES and the target "
        f"to reach are those of the baseline, {baseline}. Costs are averaged over the seeds that reach it."
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(_page(rows, note, warnings, figures(arms)), encoding="utf-8")
    except OSError as error:
        raise ExtError(f"Can't write {out}: {error.strerror}.") from None
    print_table(rows)
    print("\n".join(map(printable, [note, *(f"Warning: {text}" for text in warnings), f"Page: {out}"])))


def _page(rows: list[list[str]], note: str, warnings: list[str], images: Iterable[tuple[str, str, bytes]]) -> str:
    def cells(row: list[str], tag: str) -> str:
        return f"<tr><th>{escape(row[0])}</th>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row[1:])}</tr>"

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """,
        f"""style-src 'unsafe-inline'"><title>verl-ext report</title><style>{_STYLE}</style><h1>verl-ext report</h1>""",
        f'<div class="scroll"><table>{cells(rows[0], "th")}',
        *(cells(row, "td") for row in rows[1:]),
        "</table></div>",
        f'<p class="note">{escape(note)} Bands in the plots span the seeds.</p>',
        *(f'<p class="warning">{escape(text)}</p>' for text in warnings),
    ]
    for section, members in groupby(images, key=lambda image: image[0]):
        parts.append(f'<h2>{escape(section)}</h2><div class="figures">')
        for _, title, png in members:
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            parts.append(f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{source}"></figure>')
        parts.append("</div>")
    return "\n".join([*parts, "</html>"])
