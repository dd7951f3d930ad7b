"""Freezing parts of a model, and training them at rates of their own."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from mm_datamodule import FineTuner, MultimodalDataModule
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.parts import parameters_of
from tests import tiny
from tests.lightning_parts import quiet_trainer, weights
from tests.rows import write_chats


def part_by_name(name):
    """The first whose word is in the name, as the published checkpoints spell them."""
    words = {
        "projector": (
            "projector",
            "connector",
            "merger",
            "visual.downsample",
            "image_newline",
            "audio_tower.proj",
            "embed_vision",
            "embed_audio",
        ),
        "audio": ("audio",),
        "vision": ("vision", "visual"),
    }
    return next((part for part, own in words.items() if any(word in name for word in own)), "language")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_parameter_of_every_family_is_in_just_one_part(family):
    model, expected = tiny.build(family)[0], {}
    names = {parameter: name for name, parameter in model.named_parameters()}
    for name in names.values():
        expected.setdefault(part_by_name(name), set()).add(name)
    assert ("projector" in expected) == bool(tiny.KINDS[family])
    assert {part: {names[one] for one in parameters_of(model, part, "freeze")} for part in expected} == expected


@pytest.fixture
def fit(tmp_path, tiny_model):
    folder, rows = tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 8, image_every=1)

    def run(steps=1, checkpoint=None, **arguments):
        module = FineTuner(folder, warmup_fraction=0, **arguments)
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
        data = MultimodalDataModule(folder, mixture=rows, max_length=160, num_workers=0)
        trainer = quiet_trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
        return module

    return run


def largest_moves(module):
    """Adam's first step moves a weight by its learning rate."""
    moves, before = {}, dict(tiny.build("qwen2_vl")[0].named_parameters())
    for name, parameter in module.model.named_parameters():
        part = "norm" if name.endswith("language_model.norm.weight") else part_by_name(name)
        moves[part] = max(moves.get(part, 0), (parameter - before[name]).abs().max().item())
    return moves


def test_each_part_moves_at_its_own_rate_and_the_narrower_name_wins(fit):
    rates = {"language_model.norm": 5e-2, "vision": 1e-3, "language": 3e-3}
    moves = largest_moves(fit(learning_rate=1e-2, learning_rates=rates))
    assert moves == pytest.approx({"vision": 1e-3, "projector": 1e-2, "language": 3e-3, "norm": 5e-2}, rel=1e-2)


def test_the_first_stage_trains_the_projector_alone(fit):
    moves = largest_moves(fit(learning_rate=1e-2, freeze=["vision", "language"]))
    assert moves == pytest.approx({"vision": 0, "projector": 1e-2, "language": 0, "norm": 0}, rel=1e-2)


def test_a_run_with_rates_by_part_resumes_exactly_and_only_with_the_same_parts(fit, tmp_path):
    whole = fit(3, learning_rates={"vision": 1e-3, "projector": 1e-2})
    resumed = fit(3, tmp_path / "step=1.ckpt", learning_rates={"projector": 1e-2, "vision": 1e-3})
    assert torch.equal(weights(resumed), weights(whole))
    with pytest.raises(ConfigError, match="had learning_rates for"):
        fit(3, tmp_path / "step=1.ckpt", learning_rates={"vision": 1e-3})


def test_a_resume_that_trains_other_parameters_is_refused_even_if_their_shapes_are_the_same(fit, tmp_path):
    fit(freeze=["k_proj"])
    for arguments in ({"freeze": ["v_proj"]}, {}, {"lora": {"r": 2}}):
        with pytest.raises(ConfigError, match="trained other parameters"):
            fit(2, tmp_path / "step=1.ckpt", **arguments)
    assert fit(2, tmp_path / "step=1.ckpt", freeze=["self_attn.k_proj"]).global_step == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rates": {"audio": 1e-3}}, "learning_rates names 'audio', which"),
        ({"learning_rates": {"vision": "1e-3"}}, "not a number"),
        ({"learning_rates": {"vision": 1e-3}, "freeze": ["vision"]}, "it is frozen"),
        ({"learning_rates": {"projector": 1e-3}, "lora": {"r": 2}}, "no LoRA adapter"),
    ],
)
def test_a_rate_that_could_not_take_effect_is_refused(arguments, message, tiny_model):
    with pytest.raises(ConfigError, match=message):
        FineTuner(tiny_model("qwen2_vl"), **arguments)
