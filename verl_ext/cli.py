"""The ``verl-ext`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from verl_ext import __version__
from verl_ext.errors import ExtError
from verl_ext.launcher import MAIN_PPO, start_on_cpu


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="verl-ext", description="Rollout replay and prefix sampling for verl.")
    parser.add_argument("--version", action="version", version=f"verl-ext {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "train a tiny model through verl with both methods, offline, on a CPU"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--out", type=Path, default=Path("verl-ext-demo"), help="folder for results (%(default)s)")
    demo.add_argument("--steps", type=_positive, default=12, help="training steps (%(default)s)")

    about = "run stock verl.trainer.main_ppo with the given overrides"
    usage = "%(prog)s [--cpu] OVERRIDES..."
    train = commands.add_parser("train", help=about, description=about, usage=usage, allow_abbrev=False)
    train.add_argument("--cpu", action="store_true", help="supply all that a CPU run needs; your overrides win")
    return parser


def _train(arguments: Sequence[str], cpu: bool) -> int:
    if not cpu:
        os.execv(sys.executable, [*MAIN_PPO, *arguments])
    with start_on_cpu(arguments) as process:
        status = process.wait()
    return status if status >= 0 else 128 - status


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    try:
        if options.command == "train":
            return _train(rest, options.cpu)
        if rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        from verl_ext.demo.run import run_demo

        run_demo(options.out, options.steps)
        return 0
    except ExtError as error:
        print(f"verl-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
