"""`verify_packing`: runs samples together and alone through the user's model, to see that they stay independent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Group, RenderableType
from rich.text import Text
from torch import Tensor, nn

from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
from mm_datamodule.batching.device import to_device
from mm_datamodule.datamodule import MultimodalDataModule, imagined_run
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.inspection.display import Displayed, one_line, unwrapped
from mm_datamodule.inspection.packs_to_verify import NamedSample, choose_packs
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.types.sample import Sample
from mm_datamodule.types.text import counted

# These are shares of a sample's largest logit. A pack sums in another order, and the rounding grows with each layer.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Displayed):
    packs: int
    samples: int
    media: tuple[str, ...]  # the kinds among them
    device: str
    dtype: str
    difference: float  # the largest in any logit, as a share of its sample's largest logit
    tolerance: float
    worst: str  # the file and row of the sample that has it
    padded: bool  # the micro-batches are padded batches, and not packs
    sharing: int = 0  # how many of the samples took their first tokens from another
    pairs: bool = False  # the samples are the sides of preference pairs, or rated answers

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance

    def __rich__(self) -> RenderableType:
        together, noun = ("Padded", "micro-batch") if self.padded else ("Packed", "pack")
        kinds = ", ".join(("text", *self.media))
        lines = [
            Text(f"Ran {self.samples:,} samples ({kinds}), alone and in {counted(self.packs, noun)}."),
            Text(f"Largest difference: {self.difference:.1e} of the largest logit."),
            Text(f"Tolerance: {self.tolerance:g}, for {self.dtype} on {self.device}."),
        ]
        if self.sharing:
            lines.insert(1, Text(f"Of those, {self.sharing:,} shared a prefix with the sample before."))
        if self.passed:
            return Group(*lines, Text(f"{together} equals alone.", "bold green"))
        remedy = "Do not train on these batches." if self.padded else 'Train with batching="bucket" instead.'
        if self.sharing and not self.pairs:
            remedy = 'Turn share_prefixes off and verify again, or train with batching="bucket".'
        if self.dtype not in ("float32", "float64"):
            remedy += " To rule out rounding, verify in float32."
        verdict = Text(f"Leak: a sample's logits depend on the rest of its {noun}. {remedy}", "bold red")
        return Group(*lines, unwrapped(f"The sample that differs most: {one_line(self.worst)}"), verdict)


def verify_packing(data: MultimodalDataModule, model: nn.Module, *, packs: int = 4) -> Verification:
    """Compare the logits of some of the training data's micro-batches with those of their samples alone.

    `model` is set up as it will be trained, and `model(**batch)` returns the logits or an object with `.logits`. It
    runs where it is, under any autocast in force.
    """
    train = imagined_run(data).open("train")
    return compare_with_alone(train.configured, model, choose_packs(train, packs))


def compare_with_alone(
    configured: ConfiguredData, model: nn.Module, packs: Sequence[Sequence[NamedSample]]
) -> Verification:
    rules, weight = configured.encoder.rules, next(model.parameters())
    device = weight.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
    padded = configured.batching in ("pad", "bucket")
    collator = configured.collator("train")

    def logits(batch: dict[str, Any]) -> Tensor:
        arguments = {name: value for name, value in batch.items() if name != "labels"}
        output = model(**rules.finish(to_device(arguments, device), weight.dtype))
        result: Tensor = getattr(output, "logits", output)
        return result

    differences = []
    with _repeatable(model):
        for pack in packs:
            samples = [named.sample for named in pack]
            together = logits(collator(samples))
            if isinstance(collator, PackingCollator):
                rows = [together[0, start:] for start in collator.segments(samples)[0]]
            else:
                rows = list(together)
            for named, row in zip(pack, rows, strict=True):
                alone = logits(_alone(configured, named.sample))[0, named.sample.shared :].float()
                if not alone.isfinite().all():
                    raise ConfigError(
                        f"{named.where}: the model's logits for this sample alone are not finite in {dtype}."
                    )
                share = (row[: len(alone)] - alone).abs_().max() / alone.abs().max().clamp(min=1e-12)
                differences.append((float(share.nan_to_num(torch.inf, torch.inf)), named.where))
            del together, rows  # a long pack's logits take gigabytes
    difference, worst = max(differences)
    return Verification(
        packs=len(packs),
        samples=len(differences),
        media=tuple(sorted({item.kind for pack in packs for named in pack for item in named.sample.media})),
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        difference=difference,
        tolerance=_TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16]),
        worst=worst,
        padded=padded,
        sharing=sum(named.sample.shared > 0 for pack in packs for named in pack),
        pairs=configured.has_groups("train"),
    )


def _alone(configured: ConfiguredData, sample: Sample) -> dict[str, Any]:
    """Return a batch of one sample. A model that can work out positions gets none, so that ours are tested too."""
    collate, sample = PaddingCollator(configured.encoder.rules), replace(sample, shared=0)
    if not configured.encoder.rules.always_positions:
        with suppress(DataError):  # Omni cannot, for videos with and without sound together
            return collate([sample.as_prompt()]) | {"use_cache": False}
    return collate([sample])


@contextmanager
def _repeatable(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, and also TF32 in convolutions, which rounds far more coarsely than float32."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            yield
    finally:
        for module, training in modes:
            module.training = training
