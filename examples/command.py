"""The command line that the MovieLens examples share."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import opsreg


def parser_for(doc: str, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("ratings", metavar="RATINGS", type=Path)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--package", type=Path, help="keep the package as this file")
    parser.add_argument("--date-order", choices=["dmy", "mdy"], help="for dates like 01/02/1998")
    return parser


def main(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace, Path], None]) -> None:
    """Calls `run` with the options and the path for its package."""
    options = parser.parse_args()
    if options.epochs < 0:
        parser.error(f"--epochs is {options.epochs}, but must be at least 0")
    if options.package and (options.package.is_dir() or not options.package.parent.is_dir()):
        parser.error(f"--package is {options.package}, but must name a file in an existing folder")
    if options.package and options.package.resolve() == options.ratings.resolve():
        parser.error("--package would overwrite the ratings")
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(options, options.package or Path(folder, "model.pt2"))
    except opsreg.OpsregError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
