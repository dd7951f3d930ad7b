"""`inspect`: reports what a run will do with the data."""

import sys
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from pathlib import Path

from mm_datamodule.cli.arguments import CommandParser
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.text import printable


def run(arguments: Sequence[str]) -> int:
    description = "See what a run will do with the data, without loading weights. Fails if fit would stop."
    parser = CommandParser("inspect", description, ranks=True)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with pictures")
    parser.add_argument(
        "--sharing-estimate",
        action=BooleanOptionalAction,
        help="index again to see what share_prefixes would save (default: only for small data)",
    )
    options, settings = parser.read(arguments)
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):  # or a slip would overwrite the data
        parser.error(f"--html needs a file name that ends in .html, not {str(options.html)!r}")

    from mm_datamodule.cli.config import Config
    from mm_datamodule.inspection.display import print_json, print_result
    from mm_datamodule.inspection.report import inspect_data

    config = Config(options, settings)
    report = inspect_data(
        config.data(),
        **config.launch(options.world_size),
        **config.placement(),
        max_steps=config.trainer.max_steps,
        max_epochs=config.trainer.max_epochs,
        estimate_sharing=options.sharing_estimate,
    )
    if options.json:
        print_json(report.as_dict())
        for warning in report.run.warnings if report.run else ():
            print(warning, file=sys.stderr)
        if report.problems:
            print(printable("\n".join(["fit would stop:", *report.problems])), file=sys.stderr)
    else:
        print_result(report)
    if options.html:
        _write(options.html.expanduser(), report.as_html())
    return 1 if report.problems else 0


def _write(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--html {path} cannot be written: {error.strerror}.") from error
    print(printable(f"Wrote {path}"), file=sys.stderr)
