"""Looks at config files before LightningCLI does: for the form of `model`, and for mistakes that it would accept."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.document import raise_faults, read_document, refuse_subset_comments
from mm_datamodule.mixture.values import as_count
from mm_datamodule.types.text import redacted

_PREFERENCE_ARGUMENTS = ("loss", "beta", "sft_weight", "simpo_gamma")  # importing their class would import torch
_TOKEN = re.compile(r"""(\btoken["' ]*[=: ][ "']*)[\w-]+""")


def as_typed(arguments: Sequence[str]) -> str:
    """Return the arguments as a line for a shell, without any secret."""
    return _TOKEN.sub(r"\1...", shlex.join(map(redacted, arguments)))


def names_model_class(arguments: Sequence[str]) -> bool:
    """Return whether `model` has a class_path. Without one, its settings are FineTuner's, with no `init_args`."""
    sections = [_model_section(path) for path in config_files(arguments)]
    for name, value in _options(arguments):
        if re.match(r"--model\.(class_path|init_args|help)\b", name):
            return True
        if name == "--model":  # a class, a file or a mapping
            sections.append(value)
    for section in sections:
        if isinstance(section, str) and os.path.isfile(section):
            section = read_document(Path(section), "config")
        if isinstance(section, str) and re.fullmatch(r"[\w.]+(?<!\.yaml)(?<!\.yml)|.*class_path.*", section, re.S):
            return True
        if isinstance(section, dict) and section.keys() & {"class_path", "init_args"}:
            return True
    return False


def _options(arguments: Sequence[str]) -> list[tuple[str, str]]:
    return list(pairwise([*(word for argument in arguments for word in argument.split("=", 1)), ""]))


def config_files(arguments: Sequence[str]) -> list[Path]:
    paths = (Path(value).expanduser() for name, value in _options(arguments) if name in ("-c", "--config"))
    # A pipe can be read only once, and LightningCLI reports a missing file.
    return [path for path in paths if path.is_file()]


def _model_section(path: Path) -> object:
    document = read_document(path, "config")
    section = document.get("model") if isinstance(document, dict) else None
    return str(path.parent / section) if isinstance(section, str) and os.path.isfile(path.parent / section) else section


def _check_model_class(arguments: Sequence[str]) -> None:
    sections = [_model_section(path) for path in config_files(arguments)]
    given = {f"--model.{key}" for section in sections if isinstance(section, dict) for key in section}
    given |= {name for name, _ in _options(arguments)}
    misplaced = [name for name in _PREFERENCE_ARGUMENTS if f"--model.{name}" in given]
    if misplaced and not names_model_class(arguments):
        raise ConfigError(
            f"model.{misplaced[0]} is an argument of PreferenceTuner, but the model is a FineTuner. Under `model`, "
            "write `class_path: mm_datamodule.PreferenceTuner` and move the arguments under `init_args`."
        )


def _check_schedule(written: object) -> None:
    """Look at the entries as they were typed, since YAML reads the step 010 as 8, and 1.000 as 1."""
    for entry in written if isinstance(written, list) else [written]:
        if isinstance(entry, dict):
            refuse_subset_comments(entry.get("mixture"))
            if "step" in entry:
                as_count("A step in mixture_schedule", entry["step"], least=0)


def check_config_files(arguments: Sequence[str]) -> None:
    """Refuse a key that is written twice, a subset that YAML takes for a comment, and another class's arguments."""
    for path in config_files(arguments):
        document = read_document(path, "config")
        if document is None:
            raise ConfigError(f"The config {path} is empty.")
        try:
            path.read_text(encoding="utf-8")  # YAML allows UTF-16, and LightningCLI does not
            raise_faults(document)
            if isinstance(document, dict) and (misplaced := document.keys() & {"optimizer", "lr_scheduler"}):
                raise ConfigError(f"`{min(misplaced)}` is an argument of the model. Move it under `model`.")
            data = document.get("data") if isinstance(document, dict) else None
            for key, value in data.items() if isinstance(data, dict) else ():
                if key.endswith("mixture"):
                    refuse_subset_comments(value)
                elif key in ("mixture_schedule", "mixture_schedule+"):
                    _check_schedule(value)
                elif key == "registry" and isinstance(value, dict):
                    refuse_subset_comments(value.get("mixtures"))
        except UnicodeDecodeError as error:
            raise ConfigError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from error
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error
    _check_model_class(arguments)
