"""Starts sandboxes on a large base, one at a time and then in many episodes at once, and counts what they write.

python benchmarks/bench_sandboxes.py [--image SIF] [--episodes 64]

Without an image, the base is a repository with 1 GB of data, under bubblewrap. An image needs bash, git, tar, GNU find
and /usr/bin/python3 with pytest; a small repository is copied into it.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import repository
from verl_ext.tasks.swe.task import SweTask
from verl_ext.tasks.swe.workspace import Workspace

GROUP = 8
TEST = "from lib import VALUE\n\n\ndef test_value():\n    assert VALUE == 2\n"


def make_repo(folder: Path, megabytes: int) -> None:
    (folder / "data").mkdir(parents=True)
    for index in range(10 * megabytes):
        (folder / "data" / str(index)).write_bytes(os.urandom(110_000))
    (folder / "lib.py").write_text("VALUE = 1\n")
    (folder / ".gitignore").write_text("data\n")
    for command in ("init", "add .", "commit -m Start"):
        git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", *command.split()]
        subprocess.run(git, cwd=folder, check=True, capture_output=True)


def megabytes_in(path: str | Path) -> float:
    return int(subprocess.run(["du", "-sB1", path], capture_output=True).stdout.split()[0]) / 1e6


def one_at_a_time(task: SweTask, config: SweConfig) -> None:
    def start() -> float:
        began = time.perf_counter()
        with closing(base.stages.for_agent.above()) as sandbox:
            if sandbox.run("test -e lib.py", 60, 200).status:
                raise RuntimeError("The sandbox has no repository.")
            return time.perf_counter() - began

    with closing(repository.Base.of(task, config)) as base:
        first, later = start(), [start() for _ in range(GROUP - 1)]
    print(f"To the end of a first command: {first:.2f} s for a group's first sandbox, which sets the base up, and")
    print(f"  {statistics.median(later):.2f} s for the others (at most {max(later):.2f} s)")


async def all_at_once(task: SweTask, config: SweConfig, count: int) -> None:
    """Every second episode mends the bug. None is graded until all have a sandbox."""
    waiting, all_open, sizes = [], asyncio.Event(), []

    async def episode(index: int) -> bool:
        own = task.model_copy(update={"shell_setup": f"# group {index // GROUP}"})  # each group has its own base
        async with Workspace(own, config, str(index // GROUP)) as workspace:
            try:
                await workspace.act("bash", {"command": "git status --short"})
                await workspace.act("edit", {"path": "lib.py", "old": "", "new": f"VALUE = {2 + index % 2}\n"})
            finally:
                waiting.append(index)
                if len(waiting) == count:
                    sizes.append(megabytes_in(tempfile.gettempdir()))
                    all_open.set()
            await all_open.wait()
            return await workspace.passes() == (index % 2 == 0)

    began = time.perf_counter()
    results = await asyncio.gather(*map(episode, range(count)), return_exceptions=True)
    wrong = [each for each in results if each is not True]
    print(f"{count} episodes at once: {len(wrong)} failed or misgraded, in {time.perf_counter() - began:.0f} s", *wrong)
    print(f"  {sizes[0] / count:.2f} MB on disk for each, with its share of the group's base")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--episodes", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        repo, scratch = Path(folder, "repo"), Path(folder, "sandboxes")
        make_repo(repo, 0 if options.image else 1000)
        scratch.mkdir()
        tempfile.tempdir = str(scratch)
        task = SweTask(
            image=options.image,
            repo=str(repo),
            test_files={"test_lib.py": TEST},
            test_script="/usr/bin/python3 -m pytest -rA test_lib.py",
            expected={"test_value": "PASSED"},
        )
        print(f"The base has {megabytes_in(options.image or repo):,.0f} MB. The load is {os.getloadavg()[0]:.1f}.")
        one_at_a_time(task, SweConfig())
        asyncio.run(all_at_once(task, SweConfig(), options.episodes))
        processes = [each for each in psutil.process_iter(["cmdline"]) if folder in str(each.info["cmdline"])]
        mounts = Path("/proc/self/mounts").read_text().count(folder)
        print(f"Left: {len(list(scratch.iterdir()))} folders, {len(processes)} processes, {mounts} mounts")


if __name__ == "__main__":
    main()
