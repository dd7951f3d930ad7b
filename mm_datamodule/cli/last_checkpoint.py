"""Finds `ckpt_path="last"`.

Lightning looks only for the name `last.ckpt`, and only in the logger's new `version_N` folder. Finding nothing, it
would train from step 0, or evaluate the untrained model.
"""

import warnings
from collections.abc import Iterator, Mapping
from glob import escape
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import yaml
from fsspec import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from mm_datamodule.errors import ConfigError
from mm_datamodule.storage.files import is_url
from mm_datamodule.trainer.checkpoints import read_checkpoint
from mm_datamodule.types.text import redacted_settings

# Settings that change neither the steps nor the weights, so that a run with other values is the same run.
_INCIDENTAL = {
    *("cache_dir", "num_workers", "on_changed_data", "max_bad_fraction", "label_logits_only"),
    *("test_mixture", "predict_mixture", "generate_kwargs", "metrics", "export_dir"),
    *("gradient_checkpointing", "compile", "feature_cache"),
}


class _Found(NamedTuple):
    time: float
    path: str
    config: Path | None = None  # of the run that saved it, where other experiments may have saved too


def last_checkpoint(trainer: Trainer, config: Mapping[str, Any], *, resumes: bool) -> str | None:
    """Return the newest checkpoint of the run with these settings. None means that training has yet to begin."""
    found = sorted(_candidates(trainer), key=lambda one: one.time, reverse=True)
    sections = ("model", "data") if resumes else ("model",)
    newest = None
    for one in (one for one in found if not resumes or _can_resume(one.path)):
        newest = newest or one
        if one.config is None or not _differences(one.config, config, sections):
            if one is not newest:
                warnings.warn(f"Loading {one.path}, since {newest.path} was saved under other settings.", stacklevel=1)
            return one.path
    if newest and newest.config:
        # It may be this run before a change, or another experiment. A wrong guess either way wastes the run.
        raise ConfigError(
            f'ckpt_path "last" finds only checkpoints with other settings. The newest differs in '
            f"{', '.join(_differences(newest.config, config, sections))}. To use it, give --ckpt_path {newest.path}. "
            "For a new run, leave out ckpt_path, or give it a trainer.default_root_dir of its own."
        )
    if found:
        raise ConfigError(
            f'ckpt_path "last" finds only weights without an optimizer, as in {found[0].path}. Export them with '
            "`mm-datamodule export`, and start a new run from that folder."
        )
    if not resumes:
        raise ConfigError(f'ckpt_path "last" finds no checkpoint of a run in {trainer.default_root_dir}.')
    rank_zero_info("There is no checkpoint yet, so the run starts at step 0.")
    return None


def _candidates(trainer: Trainer) -> Iterator[_Found]:
    savers, logger = trainer.checkpoint_callbacks, trainer.logger
    for saver in savers:
        if isinstance(saver, OnExceptionCheckpoint):
            yield from _saved(saver.ckpt_path, "")
        elif isinstance(saver, ModelCheckpoint) and saver.dirpath:
            yield from _saved(str(saver.dirpath), f"/**/*{saver.FILE_EXTENSION}")
    folders = [saver.dirpath for saver in savers if isinstance(saver, ModelCheckpoint)]
    versions: list[Path] = []
    if logger is None and not (folders and all(folders)):
        yield from _saved(trainer.default_root_dir, "/checkpoints/**/*.ckpt")
    elif logger and not (folders and all(folders)):
        parent = Path(logger.save_dir or trainer.default_root_dir, str(logger.name))
        fixed = parent / (logger.version if isinstance(logger.version, str) else f"version_{logger.version}")
        if (fixed / "config.yaml").exists() or (fixed / "checkpoints").exists():
            yield from _saved(str(fixed), "/checkpoints/**/*.ckpt")
        else:
            versions = [folder for folder in parent.glob("*") if folder.is_dir()]
    for version in versions:
        for one in _saved(str(version), "/checkpoints/**/*.ckpt"):
            yield one._replace(config=version / "config.yaml")
    # A requeue's checkpoint lies outside the versions, so it is taken to be of the one that began last before it.
    starts = {file: file.stat().st_mtime for version in versions if (file := version / "config.yaml").exists()}
    for one in _saved(trainer.default_root_dir, "/hpc_ckpt_*.ckpt"):
        earlier = [file for file, start in starts.items() if start <= one.time]
        yield one._replace(config=max(earlier, key=starts.__getitem__, default=None))


def _saved(start: str, pattern: str) -> Iterator[_Found]:
    """Yield each checkpoint that matches, on a disk or at a URL. A sharded one is whole once it has its meta.pt."""
    files, path = url_to_fs(start)
    for name in files.glob(escape(path) + pattern):
        written_last = f"{name}/meta.pt" if files.isdir(name) else name
        if files.isfile(written_last):
            yield _Found(files.modified(written_last).timestamp(), files.unstrip_protocol(name).removeprefix("file://"))


def _can_resume(path: str) -> bool:
    """A ModelCheckpoint may save the weights alone. Only a file that is quick and safe to read is looked into."""
    try:
        return is_url(path) or "lr_schedulers" in read_checkpoint(path, weights_only=True, with_weights=False)
    except (UnpicklingError, RuntimeError):  # Lightning will load it, or say why it cannot
        return True


def _differences(file: Path, config: Mapping[str, Any], sections: tuple[str, ...]) -> list[str]:
    """Return the settings in which a saved config differs. One that it lacks is new in this release."""
    if not file.exists():
        return ["having no config.yaml"]
    saved = redacted_settings(yaml.safe_load(file.read_text(encoding="utf-8")) or {})
    differing = []
    for section in sections:
        theirs, ours = _arguments(saved.get(section) or {}), _arguments(config[section])
        differing += [f"{section}.{name}" for name in ours if theirs.get(name, ours[name]) != ours[name]]
    return differing


def _arguments(section: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {**section.get("init_args", section), "class_path": section.get("class_path")}
    return {name: value for name, value in arguments.items() if name not in _INCIDENTAL}
