"""`export`: turns a checkpoint or an adapter into a folder that stock transformers loads."""

import argparse
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from mm_datamodule.errors import ConfigError

_KERNEL_OPTIONS = ("attn_implementation", "use_kernels", "kernel_config")  # this machine may lack the kernels
_MOST_ROUNDED_AWAY = 0.05  # of what training changed, for an export in half precision


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mm-datamodule export",
        description="Write a checkpoint or a LoRA adapter as a folder that transformers loads, with its processor.",
    )
    parser.add_argument(
        "source", metavar="CHECKPOINT", help="a checkpoint of fit, sharded or not, or an adapter's folder"
    )
    parser.add_argument("folder", metavar="FOLDER", help="where to write; a model that is there moves to a subfolder")
    parser.add_argument(
        "--merge", action="store_true", help="merge the adapter into its base, and write the whole model"
    )
    parser.add_argument(
        "--trust", action="store_true", help="run any code that the checkpoint or its model holds; only for your own"
    )
    options = parser.parse_args(arguments[1:])

    from mm_datamodule.encoding.pretrained import adapter_base
    from mm_datamodule.model.export_folder import check_folder

    if adapter_base(options.source):
        check_folder(options.folder, options.source)
        remarks = _export_adapter(options.source, {"trust_remote_code": options.trust}, options)
    else:
        remarks = _export_checkpoint(options)
    print(f"Saved the model to {options.folder}.{remarks}")


def _export_checkpoint(options: argparse.Namespace) -> str:
    from transformers import AutoConfig

    from mm_datamodule.encoding.pretrained import hub_options
    from mm_datamodule.migrations.optimizer import TUNER_KEY, lora_of
    from mm_datamodule.model.export_folder import check_folder, write_model
    from mm_datamodule.trainer.finetuner import FineTuner

    checkpoint = _read(options.source, options.trust)
    settings = checkpoint["hyper_parameters"]
    name, model_kwargs = settings["model_name_or_path"], _without(settings.get("model_kwargs") or {}, _KERNEL_OPTIONS)
    if model_kwargs.get("trust_remote_code") and not options.trust:
        raise ConfigError(f"The checkpoint's model, {name}, runs code of its own. If you trust it, add --trust.")
    check_folder(options.folder, name)
    module = FineTuner(name, model_kwargs=model_kwargs, lora=lora_of(checkpoint), freeze=settings.get("freeze"))
    module.on_load_checkpoint(checkpoint)
    model, hub = module.model, hub_options(model_kwargs)
    # A subclass may have weights of its own beside the model.
    trained = {key: one for key, one in checkpoint["state_dict"].items() if key.startswith("model.")}
    dtype, remark = None, ""
    if not hasattr(model, "peft_config"):
        changes = ((one, trained[key]) for key, one in module.named_parameters() if key in trained)
        dtype, remark = _choose_dtype(AutoConfig.from_pretrained(name, **hub).dtype or model.dtype, changes)
    try:
        module.load_state_dict(trained)
    except RuntimeError as error:
        raise ConfigError(
            f"{options.source} does not fit the model that its settings give, so its module must have changed that. "
            f"Export it with `fit --ckpt_path {options.source} --model.export_dir FOLDER`. {error!s:.300}"
        ) from error
    if (processor := checkpoint.get(TUNER_KEY, {}).get("processor")) is None:
        processor = _pretrained_processor(name, hub)
    if dtype:
        model.to(dtype)
    elif options.merge:  # into the base as it is stored, and not as training loaded it, which may be quantised
        with tempfile.TemporaryDirectory() as adapter:
            write_model(adapter, model, processor)
            del model, module
            return _export_adapter(adapter, _without(model_kwargs, ["quantization_config"]), options)
    return remark + write_model(options.folder, model, processor)


def _export_adapter(folder: str, model_kwargs: dict[str, Any], options: argparse.Namespace) -> str:
    from transformers import AutoProcessor

    from mm_datamodule.encoding.pretrained import adapter_base, hub_options
    from mm_datamodule.model.export_folder import write_model, zipped_processor
    from mm_datamodule.model.pretrained import load_for_training
    from mm_datamodule.model.rounding import changes_by_merging

    def load(dtype: Any) -> Any:
        return load_for_training(folder, model_kwargs | {"dtype": dtype}, [], None, recompute=False)

    model, remark = load("auto"), ""
    if options.merge and not getattr(model, "is_quantized", False):
        dtype, remark = _choose_dtype(model.dtype, changes_by_merging(model))
        if dtype != model.dtype:
            del model  # so that two are never held
            model = load(dtype)
    hub = hub_options(model_kwargs)
    if Path(folder, "tokenizer_config.json").exists():
        processor = zipped_processor(AutoProcessor.from_pretrained(folder, **hub).save_pretrained)
    else:
        base, where = adapter_base(folder) or (folder, {})
        processor = _pretrained_processor(base, where | hub)
    return remark + write_model(options.folder, model.merge_and_unload() if options.merge else model, processor)


def _choose_dtype(stored: Any, changes: Iterable[tuple[Any, Any]]) -> tuple[Any, str]:
    """Return the base model's type, or float32 and the reason if that type cannot hold what training changed."""
    import torch

    from mm_datamodule.model.rounding import share_rounded_away

    lost = 0.0 if stored == torch.float32 else share_rounded_away(changes, stored)
    if lost <= _MOST_ROUNDED_AWAY:
        return stored, ""
    name = str(stored).removeprefix("torch.")
    return torch.float32, f" It is in float32. Keep it so, since {name} would undo {lost:.0%} of what training changed."


def _without(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _read(path: str, trust: bool) -> dict[str, Any]:
    from mm_datamodule.trainer.checkpoints import read_checkpoint

    try:
        checkpoint = read_checkpoint(path, weights_only=not trust)
    except UnpicklingError as error:
        raise ConfigError(f"{path} holds Python objects, which can run code. If you trust it, add --trust.") from error
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"{path} is neither a whole checkpoint nor the folder of a LoRA adapter: {error}") from error
    if "model_name_or_path" not in checkpoint.get("hyper_parameters", {}):
        raise ConfigError(f"{path} does not name its model, as a checkpoint of FineTuner or PreferenceTuner does.")
    return checkpoint


def _pretrained_processor(name: str, hub: dict[str, Any]) -> Any:
    from transformers import AutoProcessor

    from mm_datamodule.model.export_folder import zipped_processor

    warnings.warn(
        f"No processor was saved with these weights, so the export gets that of {name}. It lacks any chat template and "
        "media budgets of training's own.",
        stacklevel=1,
    )
    return zipped_processor(AutoProcessor.from_pretrained(name, **hub).save_pretrained)
