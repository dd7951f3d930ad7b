"""Describes the public interface as plain values, so that a release's can be stored and compared with today's."""

import dataclasses
import inspect
import io
import re
import tempfile
import typing
from contextlib import redirect_stdout, suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from unittest import mock

from lightning.pytorch.cli import LightningArgumentParser

import mm_datamodule
from mm_datamodule import FineTuner, MultimodalDataModule, PackingEfficiencyCallback, PreferenceTuner
from mm_datamodule.cli.main import main
from mm_datamodule.cli.section_parser import SectionParser
from mm_datamodule.mixture import options
from mm_datamodule.types.budgets import ImageBudget, Limits, VideoBudget
from tests import tiny
from tests.lightning_parts import Toy, quiet_trainer
from tests.rows import chat, pair, write_numbered, write_rows

# Outside `__all__`, but named in the docs.
DOCUMENTED_PATHS = (
    "mm_datamodule.batching.buffer.PackBuffer",
    *(f"mm_datamodule.errors.{name}Error" for name in ("User", "Config", "Data", "BadSample", "Media", "MissingMedia")),
)
# The docs say that Family's other members may change.
FAMILY_MEMBERS = ("model_types", "image_layout", "separator", "join_media", "adapt_pack", "towers")
FAMILY_MEMBERS += ("placeholders", "media_tokens", "media_tensors", "sampling_rate")


def describe():
    paths = [f"mm_datamodule.{name}" for name in mm_datamodule.__all__] + list(DOCUMENTED_PATHS)
    return {
        "names": {name: described for path in paths for name, described in _members(path)},
        "results": _result_fields(),
        "flags": {command: _flags(command) for command in _commands()},
        "registry_keys": _registry_keys(),
        "metrics": _metrics(),
    }


def _members(path):
    module, _, name = path.rpartition(".")
    value = getattr(import_module(module), name)
    if inspect.isclass(value) and issubclass(value, Exception):
        yield path, {"bases": [base.__name__ for base in value.__mro__[1:]]}
        return
    yield path, {"parameters": _parameters(value)}
    if not inspect.isclass(value):
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("mm_datamodule")]
    names = FAMILY_MEMBERS if name == "Family" else {member for base in ours for member in vars(base)}
    for member in sorted(names):
        if not member.startswith("_") or member in ("__call__", "__iter__"):
            found = getattr(value, member)
            yield f"{path}.{member}", {"parameters": _parameters(found)} if inspect.isfunction(found) else {}


def _parameters(function):
    return [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": None if parameter.default is parameter.empty else _stable_repr(parameter.default),
            "choices": sorted(typing.get_args(parameter.annotation)) if _is_literal(parameter.annotation) else [],
        }
        for parameter in inspect.signature(function).parameters.values()
    ]


def _is_literal(annotation):
    return typing.get_origin(annotation) is typing.Literal


def _stable_repr(value):
    return value.__qualname__ if inspect.isfunction(value) else repr(value)


def _result_fields():
    """The fields of what the public functions return, nested ones included."""

    def fields(hint):
        if not dataclasses.is_dataclass(hint):
            return [name for argument in typing.get_args(hint) for name in fields(argument)]
        hints = {name: inner for name, inner in typing.get_type_hints(hint).items() if not name.startswith("_")}
        properties = [name for name, _ in inspect.getmembers(hint, lambda member: isinstance(member, property))]
        return [*hints, *properties, *(f"{name}.{nested}" for name, inner in hints.items() for nested in fields(inner))]

    names = "inspect_data", "show_sample", "show_step", "verify_packing", "MultimodalDataModule.batch_info"
    functions = {name: reduce(getattr, name.split("."), mm_datamodule) for name in names}
    return {name: sorted(fields(typing.get_type_hints(function)["return"])) for name, function in functions.items()}


def _help(*arguments):
    every_flag = mock.patch.object(SectionParser, "format_help", LightningArgumentParser.format_help)
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit), every_flag:
        main([*arguments, "--help"])
    return printed.getvalue()


def _commands():
    return re.findall(r"^    (\w+) ", _help(), re.M)


def _flags(command):
    """Under `fit` and its like these are also the YAML keys. The Trainer's own are Lightning's to keep."""
    headings = re.findall(r"^  (-.*?)(?:  |$)", _help(command), re.M)
    flags = {flag for heading in headings for flag in re.findall(r"(?:^|, )(--?[\w.+-]+)", heading)}
    return sorted(flag for flag in flags if not flag.startswith("--trainer."))


def _registry_keys():
    budgets = {"image": ImageBudget, "video": VideoBudget, "limits": Limits}
    nested = {key: [field.name for field in dataclasses.fields(kind)] for key, kind in budgets.items()}
    return {"dataset": sorted(options._readers(Path())), **nested}


def _metrics():
    return sorted({*_data_metrics(), *_tuner_metrics()})


def _tuner_metrics():
    with tempfile.TemporaryDirectory() as folder:
        tiny.save("llama", model := Path(folder, "model"))
        pairs = [pair("the cat", "sits", "runs"), pair("a dog", "runs", "sits")]
        for tuner, objective, rows in (
            (FineTuner, "sft", [chat("the cat", "sits")]),
            (PreferenceTuner, "preference", pairs),
        ):
            mixtures = dict.fromkeys(("mixture", "val_mixture"), "a")
            registry = {"datasets": {"a": write_rows(Path(folder, f"{objective}.jsonl"), rows)}}
            options = dict(registry=registry, objective=objective, max_length=128, num_workers=0, cache_dir=folder)
            trainer = quiet_trainer(max_epochs=1, log_every_n_steps=1)
            trainer.fit(tuner(str(model)), datamodule=MultimodalDataModule(str(model), **mixtures, **options))
            yield from trainer.callback_metrics


def _data_metrics():
    with tempfile.TemporaryDirectory() as folder:
        registry = {"datasets": {"a": write_numbered(Path(folder, "a.jsonl"), range(8))}}
        data = MultimodalDataModule(mixture="a", registry=registry, max_length=32, num_workers=0, cache_dir=folder)
        trainer = quiet_trainer(max_steps=1, log_every_n_steps=1, callbacks=[PackingEfficiencyCallback()])
        trainer.fit(Toy(), datamodule=data)
    return [name for name in trainer.callback_metrics if name.startswith("data/")]
