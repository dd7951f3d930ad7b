"""The parser of config files that all commands share."""

import argparse
import re
import textwrap
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from mm_datamodule.errors import ConfigError
from mm_datamodule.types.text import for_message

_WIDTH = 120
_HEADINGS = {
    "model": "model: the arguments of FineTuner",
    "data": "data: the arguments of MultimodalDataModule",
}
_OTHERS = """
others:
  -c, --config FILE          A YAML file with these sections. Of several, later ones win.
  --ckpt_path FILE           A checkpoint to go on from or to evaluate, or "last" for this run's newest.
  --trainer.NAME VALUE       Any argument of Lightning's Trainer, such as max_epochs, devices or precision.
  --model CLASS              PreferenceTuner or a subclass of your own. --model.help CLASS lists its arguments.
  --seed_everything N        Seeds the model's random numbers.
  --print_config             Print every setting with its value, and exit.
"""


class SectionParser(LightningArgumentParser):
    """Reads a section with nothing in it, such as `trainer:` above lines that are commented out, as setting nothing.

    jsonargparse would put None, or any other single value, in the place of the section's defaults and of what an
    earlier file has set.
    """

    def parse_string(self, *arguments: Any, **options: Any) -> Namespace:
        config: Namespace = super().parse_string(*arguments, **options)
        for name in ("model", "data", "trainer"):
            section = config.get(name)
            if section is None:
                config.pop(name)
            elif not isinstance(section, Namespace):
                raise ConfigError(
                    f"`{name}` is {section!r:.80} in {options.get('path') or 'a config'}. "
                    "It must hold settings, each as `name: value` on an indented line of its own."
                )
        return config

    def error(self, message: str, *more: Any, **options: Any) -> NoReturn:
        super().error(for_message(message), *more, **options)  # it quotes the value that it refuses

    def format_help(self, *arguments: Any, **options: Any) -> str:
        """Give a sentence to each of our arguments, where jsonargparse would give 600 lines to Lightning's and ours."""
        sections = {name: self._help_lines(name) for name in _HEADINGS}
        if not sections["data"]:  # the help of one class, as for --model.help
            return str(super().format_help(*arguments, **options))
        parts = (f"\n{_HEADINGS[name]}\n{''.join(lines)}" for name, lines in sections.items() if lines)
        return f"{self.format_usage()}{''.join(parts)}{_OTHERS}"

    def _help_lines(self, section: str) -> list[str]:
        actions = {one.dest: one for one in self._actions if one.dest.startswith(f"{section}.")}
        return [_help_line(action) for name, action in actions.items() if not name.endswith(".help")]


def _help_line(action: argparse.Action) -> str:
    summary = (action.help or "").partition(". ")[0].removesuffix(".")
    remarks = []
    choices = re.fullmatch(r"\{([\w,]+)\}", str(action.metavar))  # how jsonargparse writes a Literal, or a bool
    if choices and not isinstance(action.default, bool):
        remarks.append(f"one of {choices[1].replace(',', ', ')}")
    if action.default not in (None, argparse.SUPPRESS):
        remarks.append(f"default: {action.default}")
    if remarks:
        summary += f" ({'; '.join(remarks)})"
    name = f"  --{action.dest:<32}"
    return textwrap.fill(summary or "-", _WIDTH, initial_indent=name, subsequent_indent=" " * len(name)) + "\n"
