"""How often a step waits for the device, and whose code makes it."""

import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import mm_datamodule
from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner, batch_loss, use_packed_attention
from tests import tiny
from tests.lightning_parts import quiet_trainer
from tests.model.test_sample_loss import laid_out
from tests.model.trees import moved
from tests.rows import chat_rows, pair_rows, write_rows

PACKAGE, TORCH = (str(Path(module.__file__).parent) for module in (mm_datamodule, torch))


@contextmanager
def synchronisations():
    """Counts them by the innermost line outside torch."""
    counts = Counter()

    def note(message, *_, **__):
        if "synchroniz" in str(message) and "prototype" not in str(message):
            frames = traceback.extract_stack()[:-1]
            frame = [f for f in frames if not f.filename.startswith(TORCH) and "warnings" not in f.filename][-1]
            counts[f"{frame.filename}:{frame.lineno}"] += 1

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("always")
        warnings.showwarning = note
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield counts


def ours(counts):
    return {place: count for place, count in counts.items() if place.startswith(PACKAGE)}


def report(capsys, title, counts):
    with capsys.disabled():
        print(f"\n{title}: {counts.total()} synchronisations", {Path(place).name: n for place, n in counts.items()})


@pytest.mark.rehearsed
def test_the_count_sees_a_synchronisation(device):
    value = torch.ones(1, device=device)
    with synchronisations() as counts:
        value.item() if value.is_cuda else warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert [(Path(place).name.split(":")[0], count) for place, count in counts.items()] == [(Path(__file__).name, 1)]


@pytest.mark.parametrize("layout", ["pack", "tree"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("llama", marks=pytest.mark.rehearsed),
        *(one for one in tiny.FAMILIES[2:] if one not in tiny.HYBRIDS),
    ],
)
def test_our_code_never_waits_in_a_forward_and_backward_pass(name, layout, device, available, capsys):
    model = tiny.build(available(name))[0].to(device).train()
    use_packed_attention(model)
    batch, info = laid_out(name, layout)
    batch = moved(batch, device)
    for _ in range(2):  # the first pass sets kernels up
        with synchronisations() as counts, torch.autocast(device.type, torch.bfloat16):
            batch_loss(model, batch, info).backward()
    if device.type == "cuda":
        report(capsys, f"{name}, {layout}", counts)
    assert not ours(counts)
    assert tiny.KINDS[name] or not counts, "a text model has no reason to wait"


class LaterSteps(Callback):
    """Counts from the start of the second step to the end of the last, with the loading between them."""

    def __init__(self):
        self.stack = ExitStack()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            self.counts = self.stack.enter_context(synchronisations())

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == trainer.max_steps - 1:
            self.stack.close()


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.rehearsed), "qwen2_5_vl"])
def test_our_code_never_waits_in_the_finetuners_steps(name, device, tiny_model, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", chat_rows(tmp_path, 40, image_every=2 if tiny.KINDS[name] else 0))
    data = MultimodalDataModule(tiny_model(name), mixture=rows, max_length=256, num_workers=0)
    steps = LaterSteps()
    trainer = quiet_trainer(accelerator=device.type, devices=1, precision="bf16-mixed", max_steps=3, callbacks=[steps])
    with steps.stack:
        trainer.fit(FineTuner(tiny_model(name)), data)
    if device.type == "cuda":
        report(capsys, f"{name}, two steps of FineTuner", steps.counts)
    assert not ours(steps.counts)


@pytest.mark.rehearsed
def test_our_code_never_waits_in_the_preference_tuners_steps(device, tiny_model, tmp_path):
    folder, rows = tiny_model("qwen2_5_vl"), write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 24))
    data = MultimodalDataModule(folder, mixture=rows, objective="preference", max_length=256, num_workers=0)
    steps = LaterSteps()
    trainer = quiet_trainer(accelerator=device.type, devices=1, precision="bf16-mixed", max_steps=3, callbacks=[steps])
    with steps.stack:
        trainer.fit(PreferenceTuner(folder, sft_weight=0.1), data)
    assert not ours(steps.counts)
