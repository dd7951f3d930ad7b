"""Reads `fit`'s config file as `fit` does, but builds only the DataModule, so that any config works on a laptop."""

import argparse
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Trainer, seed_everything

from mm_datamodule.cli.arguments import DEFAULT_MAX_LENGTH
from mm_datamodule.cli.config_files import as_typed, names_model_class
from mm_datamodule.cli.section_parser import SectionParser
from mm_datamodule.datamodule import MultimodalDataModule
from mm_datamodule.encoding.pretrained import adapter_base, hub_options
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.cache import default_cache_dir
from mm_datamodule.run.ranks import parse_data_parallel
from mm_datamodule.trainer.finetuner import FineTuner
from mm_datamodule.trainer.preference_tuner import PreferenceTuner  # noqa: F401  (so that its bare name is known)

_THAT_TAKE_MEMORY = ("model_kwargs", "lora", "freeze", "gradient_checkpointing")


@cache
def _parser(with_model_class: bool) -> SectionParser:
    """Return a parser like `fit`'s in which nothing is required, since each command needs different settings."""
    parser = SectionParser(prog="mm-datamodule", exit_on_error=False, add_help=False)
    parser.add_argument("-c", "--config", action="config")
    parser.add_argument("--seed_everything", type=bool | int, default=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    options: dict[str, Any] = {"fail_untyped": False, "sub_configs": True}
    if with_model_class:
        parser.add_subclass_arguments(FineTuner, "model", instantiate=False, fail_untyped=False)
    else:
        parser.add_class_arguments(FineTuner, "model", skip={"model_name_or_path"}, instantiate=False, **options)
        parser.add_argument("--model.model_name_or_path", type=str | None)
    parser.add_class_arguments(MultimodalDataModule, "data", skip={"max_length"}, **options)
    parser.add_argument("--data.max_length", type=int | None)
    parser.add_method_arguments(Trainer, "fit", skip={"model", "train_dataloaders", "val_dataloaders", "datamodule"})
    return parser


class Config:
    def __init__(self, options: argparse.Namespace, arguments: Sequence[str]) -> None:
        with_model_class = names_model_class(arguments)
        self._parser = _parser(with_model_class)
        try:
            self._values = self._parser.parse_args(list(arguments))
        except (ArgumentError, UnicodeDecodeError) as error:  # neither says which file it was
            raise ConfigError(f"The settings ({as_typed(arguments)}) cannot be read. {error}") from error
        self.model, self.trainer, self._data = self._values.model, self._values.trainer, self._values.data
        if with_model_class:  # a subclass need not have all of FineTuner's arguments
            given = self.model.get("init_args") or Namespace()
            self.model = Namespace(**{name: given.get(name) for name in ("model_name_or_path", *_THAT_TAKE_MEMORY)})
        if options.model is not None:
            self.model.model_name_or_path = self._data.model_name_or_path = options.model
            self._data.mixture = options.mixture
            if self._data.max_length is None:
                self._data.max_length = DEFAULT_MAX_LENGTH
        if self._data.model_name_or_path is None:
            self._data.model_name_or_path = self.model.model_name_or_path
        if self._data.model_name_or_path == self.weights and (shared := hub_options(self.model.model_kwargs or {})):
            self._data.processor_kwargs = shared | (self._data.processor_kwargs or {})

    @property
    def weights(self) -> str | None:
        name: str | None = self.model.model_name_or_path or self._data.model_name_or_path
        return name

    @property
    def cache_dir(self) -> Path:
        return Path(self._data.cache_dir or default_cache_dir()).expanduser().absolute()

    @property
    def names_data(self) -> bool:
        names = "mixture", "mixture_schedule", "val_mixture", "test_mixture", "predict_mixture"
        return any(self._data[name] is not None for name in names)

    def data(self) -> MultimodalDataModule:
        if not self.names_data:
            raise ConfigError(
                "There is no data. Give --config FILE, with data.mixture in it, or a model and a data file."
            )
        if self._data.max_length is None:
            raise ConfigError("data.max_length is not set. Add it to the file, or give --data.max_length.")
        if self.cache_dir.is_file():
            raise ConfigError(f"cache_dir must be a folder, and {self.cache_dir} is a file.")
        if not isinstance(seed := self._values.seed_everything, bool):
            seed_everything(seed, verbose=False)  # a user's Dataset class may draw on it
        data: MultimodalDataModule = self._parser.instantiate(Namespace(data=self._data)).data
        return data

    def launch(self, world_size: int | None) -> dict[str, Any]:
        """Return the arguments by which `inspect_data` and `show_step` are told the Trainer's flags."""
        return {
            "world_size": self._data_parallel_ranks(world_size),
            "accumulate_grad_batches": self.trainer.accumulate_grad_batches,
            "limit_train_batches": self.trainer.limit_train_batches,
        }

    def placement(self) -> dict[str, Any]:
        """Return the arguments from which `inspect_data` estimates memory."""
        tuner = {name: self.model[name] for name in _THAT_TAKE_MEMORY}
        if tuner["lora"] is None and self.weights and adapter_base(self.weights):
            tuner["lora"] = {}
        strategy, precision = self.trainer.strategy, str(self.trainer.precision or 32)
        name = (strategy.class_path if isinstance(strategy, Namespace) else str(strategy)).lower()
        return {
            "tuner": tuner,
            "precision": precision if "-" in precision else f"{precision}-{'mixed' if '16' in precision else 'true'}",
            "strategy": "fsdp" if "fsdp" in name or "modelparallel" in name else None,
        }

    def _data_parallel_ranks(self, world_size: int | None) -> int:
        ranks, peers = self._ranks_with_peers(world_size), max(self._data.context_parallel, 1)
        is_assumed = world_size is None and _device_count(self.trainer.devices) is None
        if ranks % peers and not is_assumed:
            raise ConfigError(f"context_parallel={peers} does not divide a world size of {ranks}.")
        return int(max(ranks // peers, 1))

    def _ranks_with_peers(self, world_size: int | None) -> int:
        if world_size is not None and world_size < 1:
            raise ConfigError(f"--world-size must be at least 1, not {world_size}.")
        if world_size is None and (place := parse_data_parallel(self._data.data_parallel)):
            return place[1]
        nodes, devices = self.trainer.num_nodes, _device_count(self.trainer.devices)
        if nodes < 1:
            raise ConfigError(f"trainer.num_nodes must be at least 1, not {nodes}.")
        mesh = self.trainer.strategy.get("init_args", {}) if isinstance(self.trainer.strategy, Namespace) else {}
        tensor_parallel, data_parallel = mesh.get("tensor_parallel_size", 1), mesh.get("data_parallel_size")
        if world_size is None and isinstance(data_parallel, int):
            return data_parallel
        if tensor_parallel == "auto":  # each node is then one data-parallel rank
            if devices is None:
                return data_parallel if isinstance(data_parallel, int) else int(nodes)
            tensor_parallel = devices
        if world_size is None:
            if devices is None and self._data.global_batch_size is None and self.trainer.accelerator != "cpu":
                print("Assuming one GPU on each node. If the run will have more, give --world-size.", file=sys.stderr)
            world_size = (devices or tensor_parallel) * nodes
        if tensor_parallel < 1 or world_size % tensor_parallel:
            raise ConfigError(f"tensor_parallel_size={tensor_parallel} does not divide a world size of {world_size}.")
        return int(world_size // tensor_parallel)


def _device_count(devices: list[int] | str | int) -> int | None:
    """Return how many devices `trainer.devices` names, or None if that depends on the machine."""
    if isinstance(devices, list):
        return len(devices)
    written = str(devices).strip()
    if "," in written:
        return sum(bool(part.strip()) for part in written.split(","))
    return int(written) if written.isdecimal() and int(written) else None
