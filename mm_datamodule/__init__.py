"""Packed multimodal batches for PyTorch Lightning. Names load on first use, so importing this needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
    from mm_datamodule.datamodule import MultimodalDataModule
    from mm_datamodule.encoding.families import Family, register_family
    from mm_datamodule.inspection.report import inspect_data
    from mm_datamodule.inspection.samples import show_sample
    from mm_datamodule.inspection.steps import show_step
    from mm_datamodule.inspection.verification import verify_packing
    from mm_datamodule.model.attention import use_packed_attention
    from mm_datamodule.model.own_attention import packed_attention
    from mm_datamodule.model.sample_loss import batch_loss, sample_log_probs
    from mm_datamodule.planning import pack_lengths
    from mm_datamodule.standalone.groups import MicroBatchCollator, calculate_num_micro_batches
    from mm_datamodule.standalone.packing_loader import PackingDataLoader
    from mm_datamodule.standalone.vila import VilaCollator
    from mm_datamodule.trainer.efficiency import PackingEfficiencyCallback
    from mm_datamodule.trainer.feature_cache import use_feature_cache
    from mm_datamodule.trainer.finetuner import FineTuner
    from mm_datamodule.trainer.preference_tuner import PreferenceTuner

_MODULES = {
    "Family": "encoding.families",
    "FineTuner": "trainer.finetuner",
    "MicroBatchCollator": "standalone.groups",
    "MultimodalDataModule": "datamodule",
    "PackingCollator": "batching.collators",
    "PackingDataLoader": "standalone.packing_loader",
    "PackingEfficiencyCallback": "trainer.efficiency",
    "PaddingCollator": "batching.collators",
    "PreferenceTuner": "trainer.preference_tuner",
    "VilaCollator": "standalone.vila",
    "batch_loss": "model.sample_loss",
    "calculate_num_micro_batches": "standalone.groups",
    "inspect_data": "inspection.report",
    "pack_lengths": "planning",
    "packed_attention": "model.own_attention",
    "register_family": "encoding.families",
    "sample_log_probs": "model.sample_loss",
    "show_sample": "inspection.samples",
    "show_step": "inspection.steps",
    "use_feature_cache": "trainer.feature_cache",
    "use_packed_attention": "model.attention",
    "verify_packing": "inspection.verification",
}

__all__ = [
    "Family",
    "FineTuner",
    "MicroBatchCollator",
    "MultimodalDataModule",
    "PackingCollator",
    "PackingDataLoader",
    "PackingEfficiencyCallback",
    "PaddingCollator",
    "PreferenceTuner",
    "VilaCollator",
    "batch_loss",
    "calculate_num_micro_batches",
    "inspect_data",
    "pack_lengths",
    "packed_attention",
    "register_family",
    "sample_log_probs",
    "show_sample",
    "show_step",
    "use_feature_cache",
    "use_packed_attention",
    "verify_packing",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
