"""Experiments and benchmarks for jaxbn. Each writes JSON and a figure to --out."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from . import InputError

try:
    from . import batch_size, benchmark, mnist, online, pretrained, recurrent, repair, shift, sweep
except ModuleNotFoundError as error:
    sys.exit(f'error: {error}. Install the experiments extra: pip install ".[experiments]"')

COMMANDS = {
    "mnist": mnist,
    "sweep": sweep,
    "shift": shift,
    "repair": repair,
    "pretrained": pretrained,
    "batch-size": batch_size,
    "online": online,
    "recurrent": recurrent,
    "benchmark": benchmark,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = str(module.__doc__).splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        subparser.add_argument(
            "--out", type=Path, default="results", metavar="DIR", help="default: results"
        )
        module.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        file_stem, results, figure = COMMANDS[args.command].run_command(args)
        json_path, figure_path = args.out / f"{file_stem}.json", args.out / f"{file_stem}.png"
        json_path.write_text(json.dumps(results, indent=1, default=lambda array: array.tolist()))
        figure.savefig(figure_path, dpi=110)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {json_path} and {figure_path}")


if __name__ == "__main__":
    main()
