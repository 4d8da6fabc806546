"""Times ``verl-ext inspect`` on 1 GB of generated dumps, and reports its peak memory and the size of its page.

python benchmarks/bench_inspect.py [FOLDER]     # keeps the dumps and the pages there

The responses are pieces of Python's own library, with some HTML, so that they compress as real text does.
"""

import json
import random
import sys
import sysconfig
import tempfile
from pathlib import Path

from bench_streaming import measure

SIZE, GROUP, PROMPTS_A_STEP, PROMPTS = 10**9, 8, 128, 1024
HTML = '<table><tr><td onclick="alert(1)">x</td></tr></table></pre></script><img src=x onerror="alert(2)">'


def write_dumps(folder: Path, characters: int) -> None:
    rng = random.Random(0)
    corpus = "".join(
        path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )

    def text(length: int) -> str:
        return corpus[(start := rng.randrange(len(corpus) - length)) : start + length]

    prompts = [f"system\nThink first.\nuser\nTask {n}: {text(200)}\nassistant\n" for n in range(PROMPTS)]
    (folder / "__replayed__").mkdir(parents=True)
    written, step, parents = 0, 0, []
    while written < SIZE:
        step, jobs, parents = step + 1, parents, []
        with open(folder / f"{step}.jsonl", "w") as file:
            for place in range(PROMPTS_A_STEP):
                parent = jobs.pop() if jobs else {}
                prompt = parent.get("input") or prompts[(step * PROMPTS_A_STEP + place) % PROMPTS]
                prefix, passes = parent.get("output", "")[: characters // 2], rng.randint(0, GROUP)
                for index in range(GROUP):
                    output, passed = prefix + HTML + text(characters - len(prefix) - len(HTML)), index < passes
                    ext = {
                        "prefix_tokens": len(prefix) // 4,
                        "prefix_chars": len(prefix),
                        "parent": parent.get("uid", ""),
                    }
                    ext |= {"bucket": "very_hard" if parent else "", "weight": float(0 < passes < GROUP)}
                    row = {"input": prompt, "output": output, "gts": "1", "score": float(passed), "step": step}
                    row |= {"uid": f"{step}-{place}_{index}_0", "ext": {**ext, "tokens": characters // 4}}
                    written += file.write(json.dumps(row, ensure_ascii=False) + "\n")
                    parents += [row] * (passed and passes == 1 and not parent)
        drawn = (f"{step - 1}-{place}_0_0,1.0,1\n" for place in range(PROMPTS_A_STEP * (step > 1)))
        (folder / "__replayed__" / f"{step}.csv").write_text("uid,weight,age\n" + "".join(drawn))


def main(root: Path) -> None:
    for tokens in (100, 1000, 16000):
        folder, page = root / str(tokens), root / f"{tokens}.html"
        if not folder.exists():
            write_dumps(folder, 4 * tokens)
        seconds, memory = measure("inspect", folder, "--out", page)
        print(f"{tokens:6,} tokens {seconds:5.1f} s {memory:4.0f} MiB, page of {page.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
