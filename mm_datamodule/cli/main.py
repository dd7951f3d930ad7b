"""The entry point. It imports a command's module only to run it, so `--help` needs no torch."""

import argparse
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mm_datamodule.cli.config_files import check_config_files
from mm_datamodule.errors import UserError
from mm_datamodule.types.text import for_message, printable

_COMMANDS = {
    "fit": ("trainer", "Train a model."),
    "validate": ("trainer", "Give the validation loss."),
    "test": ("trainer", "Give the test loss."),
    "predict": ("trainer", "Generate an answer for each row of predict_mixture."),
    "score": ("score", "Give each training row's loss, to find the rows that hurt."),
    "export": ("export", "Turn a checkpoint or an adapter into a folder that transformers loads."),
    "inspect": ("inspect", "See what a run will do with the data, without loading weights."),
    "show": ("show", "See a sample, a pack or a step as the model will."),
    "index": ("index", "Build, locate or clear the index cache."),
    "verify": ("verify", "Check on your own model and data that packed equals unpacked."),
}


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print this package's warnings without the file and the line of code that gave them."""
    usual, package = warnings.formatwarning, Path(__file__).parents[1]

    def plain(message: Warning | str, category: type[Warning], filename: str, lineno: int, line: Any = None) -> str:
        if Path(filename).is_relative_to(package):
            return f"warning: {for_message(str(message))}\n"
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = plain
    try:
        yield
    finally:
        warnings.formatwarning = usual


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="mm-datamodule",
        description="Packed multimodal batches for PyTorch Lightning.",
        epilog="All commands but export read the same YAML file: mm-datamodule COMMAND --config FILE",
    )
    parser.add_argument("--version", action="version", version=version("mm-datamodule"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit a pipe's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_config_files(arguments)
        module = import_module(f"mm_datamodule.cli.{_COMMANDS[command][0]}")
        with _plain_warnings():  # only now, since importing Lightning sets a format of its own
            status: int | None = module.run(arguments)
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    return status or 0
