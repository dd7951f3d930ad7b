"""The estimate of memory, against the peak that the CPU's allocator records in a real fit."""

import random

import numpy as np
import pytest

from mm_datamodule import FineTuner, MultimodalDataModule, batch_loss, inspect_data
from mm_datamodule.model.memory import MemoryModel, Placement, Sizes
from mm_datamodule.model.pretrained import without_weights
from tests import tiny
from tests.lightning_parts import quiet_trainer
from tests.media_files import write_image
from tests.memory import peak_bytes
from tests.rows import chat, sentence, write_rows

LORA = {"lora": {"r": 8}}
RECOMPUTED = {"gradient_checkpointing": True}


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    """Models in which activations, logits and the optimizer all count."""

    def folder(family):
        path = tmp_path_factory.getbasetemp() / f"wider-{family}"
        if not path.exists():
            kind, config, processor = tiny._parts(family)
            config = type(config).from_dict(config.to_dict())
            text, vision = config.get_text_config(), getattr(config, "vision_config", None)
            text.update({"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 3000})
            text.update({"num_hidden_layers": 6, "head_dim": 16, "sliding_window": 4096})
            if getattr(text, "layer_types", None):
                text.layer_types *= 3
            if vision is not None:
                vision.update({"hidden_size": 48, "intermediate_size": 160, "out_hidden_size": 64})
                vision.update({"depth": 4, "num_hidden_layers": 4})
            kind._from_config(config).save_pretrained(path)
            processor.save_pretrained(path)
        return str(path)

    return folder


def rows_for(family, folder):
    """Long questions, long answers and many images, each enough for a pack of its own."""
    rng = random.Random(0)
    rows = [chat(sentence(rng, 230), "a"), chat("a", sentence(rng, 210))]
    if tiny.KINDS[family]:
        write_image(folder / "image.png", 256, 256)
        rows.append(chat("a", "a", ["image.png"] * {"gemma3": 40}.get(family, 9)))
    return write_rows(folder / "rows.jsonl", rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tuner", "precision"),
    [
        ("llama", {}, "32-true"),
        ("llama", LORA | {"model_kwargs": {"dtype": "bfloat16"}}, "32-true"),
        ("qwen2_5_vl", {}, "bf16-mixed"),
        ("qwen2_5_vl", RECOMPUTED, "32-true"),
        ("qwen3_vl", LORA | RECOMPUTED, "bf16-mixed"),
        ("gemma3", {"freeze": ["vision"]}, "bf16-true"),
    ],
)
def test_the_estimate_is_within_a_quarter_of_the_measured_peak(wider, tmp_path, family, tuner, precision):
    folder = wider(family)
    data = MultimodalDataModule(folder, mixture=rows_for(family, tmp_path), max_length=800, num_workers=0)
    report = inspect_data(data, tuner=tuner, precision=precision)
    module = FineTuner(folder, **tuner)
    trainer = quiet_trainer(max_epochs=2, precision=precision)
    peak = peak_bytes(lambda: trainer.fit(module, datamodule=data))
    if precision != "bf16-true":  # which makes new weights
        peak += sum(weight.nbytes for weight in module.parameters())
    print(family, tuner, precision, f"{report.memory.peak / peak:.2f} of {peak / 1e6:.1f} MB")
    assert report.memory.peak == pytest.approx(peak, rel=0.25)


def test_the_heaviest_micro_batch_is_the_one_that_takes_the_most_memory(wider, tmp_path):
    """By compute it would be the long question, but the answer's logits take more."""
    folder = wider("llama")
    data = MultimodalDataModule(folder, mixture=rows_for("llama", tmp_path), max_length=800, num_workers=0)
    heaviest, model = inspect_data(data).epoch.heaviest, FineTuner(folder).model
    peaks = [
        peak_bytes(lambda batch=batch, number=number: batch_loss(model, batch, data.batch_info(number)).backward())
        for number, batch in enumerate(data.train_dataloader())
    ]
    assert (heaviest.step, heaviest.cost < 1) == (peaks.index(max(peaks)), True)


def test_sharding_divides_the_state_and_context_parallel_the_activations(wider, tmp_path):
    def figures(ranks, strategy, **settings):
        data = MultimodalDataModule(wider("llama"), mixture=rows_for("llama", tmp_path), max_length=800, **settings)
        return inspect_data(data, world_size=ranks, strategy=strategy).memory

    weights = sum(weight.nbytes for weight in FineTuner(wider("llama")).parameters())
    alone, split = figures(1, None), figures(1, "fsdp", context_parallel=8)
    assert (alone.state, figures(2, None).state) == (4 * weights, 5 * weights)
    assert weights / 2 < split.state < 1.5 * weights
    assert split.peak - split.state < (alone.peak - alone.state) / 6


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_has_an_estimate_that_counts_its_weights_and_its_tower(family):
    model = tiny.build(family)[0]
    memory = MemoryModel(without_weights(model.config, "float32", (), None, recompute=False), Placement())
    assert memory.state == 4 * model.num_parameters() + 12 * model.num_parameters(only_trainable=True)
    text, media = memory.activations(Sizes(*np.array([[1000, 1000], [10, 10], [0, 900]])))
    assert text > 0 and (media > text) == bool(tiny.KINDS[family])
