"""The cache of features. The oracle is the same model on the same data, with no cache."""

import copy
import errno
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from PIL import Image

from mm_datamodule import (
    FineTuner,
    MultimodalDataModule,
    PreferenceTuner,
    inspect_data,
    use_feature_cache,
    use_packed_attention,
)
from mm_datamodule.encoding.families import media_towers
from mm_datamodule.encoding.media import cached_features
from mm_datamodule.errors import ConfigError
from mm_datamodule.inspection.cache_files import clear_cache
from mm_datamodule.model.parts import parameters_of
from mm_datamodule.storage import bounded_folder
from tests import tiny
from tests.lightning_parts import FsdpOnCpu, quiet_trainer
from tests.media_files import noise, tone, write_audio, write_image, write_video
from tests.processes import on_ranks, rank_count
from tests.rows import chat, pair_rows, write_chats, write_questions, write_rows

CACHED = [family for family in tiny.FAMILIES if tiny.KINDS[family] and family != "qwen2_audio"]
NEED_A_FROZEN_PROJECTOR = ("glm4v", "lfm2_vl", "llava_onevision", "mistral3")
LORA = {"r": 2, "init_lora_weights": False}


def entries():
    return sorted(Path(os.environ["MM_DATAMODULE_CACHE"]).glob("features/*/*"))


def frozen(family, *parts):
    model = tiny.build(family)[0].train()
    use_packed_attention(model)
    for part in parts or ["projector"]:
        for parameter in parameters_of(model, part, "freeze") if part else ():
            parameter.requires_grad_(False)
    for tower in (one for own in media_towers(model).values() for one in own):
        tower.requires_grad_(False)
    return model


def count_inputs(model):
    """Return a list that gains the size of the input whenever a tower's first convolution or linear layer runs."""
    sizes, layers = [], (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)
    towers = ([part for one in own for part in one.modules()] for own in media_towers(model).values())
    for first in {next(part for part in parts if isinstance(part, layers)) for parts in towers}:
        first.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    return sizes


def one_pass(model, data):
    """Return the gradient of a whole pass."""
    model.zero_grad()
    loader = data.train_dataloader()
    for batch in loader:
        model(**batch).loss.backward()
    loader.close()
    return {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}


def assert_same(gradient, expected):
    assert gradient.keys() == expected.keys()
    ours, theirs = (torch.cat([one[name].flatten() for name in expected]) for one in (gradient, expected))
    assert (ours - theirs).norm() < 2e-5 * theirs.norm()
    outside = [name for name in expected if "language" not in name and "text_model" not in name]
    for name in outside:
        assert (gradient[name] - expected[name]).norm() <= 1e-3 * expected[name].norm() + 1e-6, name


def media_rows(folder, kinds):
    def image(seed):
        return write_image(folder / f"{seed}.png", 50 + 20 * (seed % 2), 60, seed=seed)

    def video(seed):
        def picture(number, width, height):
            return noise(width, height, 100 * seed + number)

        return write_video(folder / f"{seed}.mp4", frames=8 + seed, picture=picture, sound_seconds=0.8)

    def audio(seed):
        return write_audio(folder / f"{seed}.wav", samples=tone(0.4 + 0.3 * seed, hertz=300 + 100 * seed))

    rows = [chat("a cat", "sits")]
    for kind in kinds:
        paths = list(map({"image": image, "video": video, "audio": audio}[kind], range(4 - (kind == "video"))))
        for own in (paths[:1], paths[1:2], paths[2:]):
            rows.append(chat(f"<{kind}>" * len(own) + "the dog", "runs") | {f"{kind}s": own})
    return write_rows(folder / "rows.jsonl", rows)


def datamodule(folder, rows, **options):
    return MultimodalDataModule(folder, mixture=rows, **dict(max_length=2048, num_workers=0) | options)


@pytest.mark.parametrize("family", CACHED)
def test_every_family_has_the_uncached_gradient_with_none_some_or_all_of_its_media_cached(tmp_path, tiny_model, family):
    video = {"max_frames": 2} | ({"sound": True} if "omni" in family else {})
    data = datamodule(tiny_model(family), media_rows(tmp_path, tiny.KINDS[family]), video=video, shuffle=False)
    for trains_projector in [False, True][: 1 + (family not in NEED_A_FROZEN_PROJECTOR)]:
        model = frozen(family, "" if trains_projector else "projector")
        if "omni" in family:  # its sound's projector cannot be parted from the tower
            model.model.audio_tower.requires_grad_(False)
        inputs = count_inputs(model)
        use_feature_cache(model, data, False)
        expected = one_pass(model, data)
        uncached = sum(inputs)
        use_feature_cache(model, data)
        assert_same(one_pass(model, data), expected)
        for path in sorted(entries(), key=os.path.getmtime)[::2]:
            path.unlink()
        inputs.clear()
        assert_same(one_pass(model, data), expected)
        assert 0 < sum(inputs) < uncached
        inputs.clear()
        assert_same(one_pass(model, data), expected)
        assert len(inputs) == (family == "llava_onevision")  # which computes the sample with two images
        shutil.rmtree(entries()[0].parent)


@pytest.mark.parametrize(
    "options", [{"batching": "bucket"}, {"batching": "stream"}, {"share_prefixes": True, "num_workers": 1}], ids=str
)
def test_padded_batches_streams_and_trees_take_cached_features(tmp_path, tiny_model, options):
    model, rows = frozen("qwen3_vl"), write_questions(tmp_path / "rows.jsonl", images=3, questions=2)
    data, inputs = datamodule(tiny_model("qwen3_vl"), rows, **options), count_inputs(model)
    expected = one_pass(model, data)
    use_feature_cache(model, data)
    one_pass(model, data)
    entries()[0].unlink()
    assert_same(one_pass(model, data), expected)
    inputs.clear()
    assert_same(one_pass(model, data), expected)
    assert not inputs


@pytest.fixture
def warm(tmp_path, tiny_model):
    """A model and its data, with all four images in the cache."""
    images = [write_image(tmp_path / f"{seed}.png", 112, 112, seed=seed, compress_level=0) for seed in range(4)]
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a cat", "sits", [image]) for image in images])
    model, data = frozen("qwen2_vl"), datamodule(tiny_model("qwen2_vl"), rows)
    use_feature_cache(model, data)
    one_pass(model, data)
    assert len(entries()) == 4
    return model, data


def assert_exact(model, data):
    use_feature_cache(model, data, False)
    expected = one_pass(model, data)
    use_feature_cache(model, data)
    assert_same(one_pass(model, data), expected)


def test_an_image_that_changes_only_past_its_cheap_fingerprint_is_computed_again(tmp_path, warm):
    path, pixels = tmp_path / "0.png", noise(112, 112)
    start, times = path.read_bytes()[: 2**14], path.stat()
    pixels[80:] = 0
    Image.fromarray(pixels).save(path, compress_level=0)
    assert path.read_bytes().startswith(start) and path.stat().st_size == times.st_size
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_exact(*warm)
    assert len(entries()) == 5


def test_other_weights_preprocessing_or_precision_find_no_entry(tmp_path, tiny_model, warm):
    model, data = warm
    model.model.visual.blocks[0].mlp.fc1.weight.data.mul_(2)
    assert_exact(model, data)
    model.model.visual.merger.ln_q.weight.data.mul_(2)
    assert_exact(model, data)
    processor = copy.deepcopy(data.processor)
    processor.image_processor.image_mean = (0.1, 0.1, 0.1)
    for options in ({"processor": processor}, {"image": {"max_pixels": 56 * 56}}, {"dtype": "bfloat16"}):
        assert_exact(model, datamodule(tiny_model("qwen2_vl"), str(tmp_path / "rows.jsonl"), **options))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_exact(model, data)
    assert len(entries()) == 7 * 4


def test_what_would_make_a_batchs_features_wrong_raises_with_the_remedy(warm):
    model, data = warm
    batch, weight = next(iter(data.train_dataloader())), model.model.visual.blocks[0].mlp.fc1.weight
    for other in (tiny.build("qwen2_vl")[0], copy.deepcopy(model)):
        with pytest.raises(ConfigError, match="feature_cache=False"):
            other(**batch)
    with pytest.raises(ConfigError, match="autocast"), torch.autocast("cpu", torch.bfloat16):
        model(**batch)
    model(**batch, output_hidden_states=weight.mul_(1) is None)  # written to, but the same
    weight.requires_grad_(True)
    with pytest.raises(ConfigError, match="unfrozen or changed"):
        model(**batch)
    weight.requires_grad_(False).mul_(2)
    with pytest.raises(ConfigError, match="unfrozen or changed"):
        model(**batch)


def test_a_model_that_takes_cached_features_can_still_be_pickled_and_generate(tmp_path, tiny_model, warm):
    data = datamodule(tiny_model("qwen2_vl"), None, predict_mixture=str(tmp_path / "rows.jsonl"))
    use_feature_cache(warm[0], data)
    prompts = next(iter(data.predict_dataloader())) | {"max_new_tokens": 3, "num_beams": 2}
    again = pickle.loads(pickle.dumps(warm[0]))
    assert again.eval().generate(**prompts).equal(tiny.build("qwen2_vl")[0].generate(**prompts))


def flip(image, rng):
    return image.rotate(180)


@pytest.mark.parametrize("cause", ["parameter", "dropout", "adapter", "augment"])
def test_it_is_off_where_the_towers_output_may_vary(tmp_path, tiny_model, warm, cause):
    model, data = warm
    block = model.model.visual.blocks[0]
    if cause == "parameter":
        block.norm1.bias.requires_grad_(True)
    elif cause == "dropout":
        block.attn.attention_dropout = 0.1
    elif cause == "adapter":
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["fc1"]), block).requires_grad_(False)
    else:
        registry = {"rows": {"path": str(tmp_path / "rows.jsonl"), "augment": f"{__name__}.flip"}}
        data = datamodule(tiny_model("qwen2_vl"), "rows", registry=registry)
        use_feature_cache(model, data)
    inputs = count_inputs(model)
    one_pass(model, data)
    assert sum(inputs) == 4 * 112 * 112 * 6 and len(entries()) == 4


def test_a_damaged_or_deleted_cache_is_written_again(warm):
    first, second, third, fourth = entries()
    whole = [path.read_bytes() for path in entries()]
    first.write_bytes(b"")
    second.write_bytes(whole[1][:100] + b"damage" + whole[1][106:])
    third.write_bytes(whole[2][:-50])
    fourth.write_bytes(whole[0])
    assert_exact(*warm)
    assert [path.read_bytes() for path in entries()] == whole
    clear_cache(first.parents[2])
    assert not first.parents[1].exists()
    assert_exact(*warm)
    assert len(entries()) == 4


def test_a_full_disk_costs_nothing_but_time(warm, monkeypatch):
    def no_space(file, *_):
        file.write(b"a part")
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.rmtree(entries()[0].parent)
    monkeypatch.setattr(bounded_folder, "write_arrays", no_space)
    assert_exact(*warm)
    assert not entries()


@pytest.mark.parametrize("is_default", [True, False])
def test_a_bounded_cache_evicts_other_runs_entries_and_then_keeps_its_own(warm, monkeypatch, is_default):
    (model, data), old = warm, entries()
    bound = 3.5 * old[0].stat().st_size + 4096
    if is_default:
        free = lambda _: 4 * bound - sum(path.stat().st_size for path in entries())  # noqa: E731
        monkeypatch.setattr(bounded_folder, "_free_bytes", free)
    model.model.visual.merger.ln_q.weight.data.mul_(2)
    use_feature_cache(model, data, "auto" if is_default else bound / 1e9)
    one_pass(model, data)
    kept = entries()
    assert kept and not set(kept) & set(old) and sum(path.stat().st_size for path in kept) <= bound
    one_pass(model, data)
    assert set(kept) <= set(entries()) and len(entries()) < 4


class Gradients(Callback):
    """Keeps each step's gradient, and what went into the tower in each epoch."""

    def __init__(self):
        self.steps, self.epochs = [], []

    def setup(self, trainer, module, stage):
        self.inputs = count_inputs(module.model.get_base_model() if module.hparams["lora"] else module.model)

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append(sum(self.inputs))
        self.inputs.clear()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = [one.grad for one in module.parameters() if one.grad is not None]
        self.steps.append(torch.cat([getattr(one, "to_local", one.clone)().flatten() for one in grads]))


def fit(folder, rows, tuner=FineTuner, options=(), data=(), strategy="auto", **flags):
    torch.manual_seed(0)
    seen, module = Gradients(), tuner(folder, **{"lora": LORA} | dict(options))
    strategy = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, lambda: strategy)()
    flags |= dict(callbacks=[seen, *flags.get("callbacks", [])], strategy=strategy, devices=rank_count())
    quiet_trainer(**{"max_epochs": 2} | flags).fit(module, datamodule(folder, rows, max_length=100, **dict(data)))
    return seen


def assert_same_steps(seen, expected, error=1e-4):
    for ours, theirs in zip(seen.steps, expected.steps, strict=True):
        assert (ours - theirs).norm() <= error * theirs.norm()


def test_by_default_later_epochs_and_a_second_run_skip_the_tower(tmp_path, tiny_model):
    folder, rows = tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 6, image_every=1)
    run = dict(data={"val_fraction": 0.3}, precision="bf16-mixed")
    options = {"lora": None, "freeze": ["vision"]}  # the projector trains
    expected = fit(folder, rows, options=options | {"feature_cache": False}, **run)
    assert not entries()
    first, second = fit(folder, rows, options=options, **run), fit(folder, rows, options=options, **run)
    assert first.epochs == [expected.epochs[0], 0] and second.epochs == [0, 0]
    assert_same_steps(first, expected, 0.02)
    assert_same_steps(second, first, 0)


def test_one_pass_keeps_only_the_media_that_it_meets_again(tmp_path, tiny_model):
    folder, images = tiny_model("qwen2_vl"), [write_image(tmp_path / f"{n}.png", seed=n) for n in range(3)]
    rows = [chat("a cat", "sits", [image]) for image in images]
    distinct = write_rows(tmp_path / "distinct.jsonl", rows)
    for flags in ({"max_epochs": 1}, {"max_epochs": -1, "max_steps": 1}):
        fit(folder, distinct, **flags)
    assert not entries()
    fit(folder, write_rows(tmp_path / "again.jsonl", [*rows, chat("a dog", "runs", images[:1])]), max_epochs=1)
    assert len(entries()) == 1
    fit(folder, f"{distinct}*2", max_epochs=1)
    assert len(entries()) == 3


def test_a_tower_that_is_unfrozen_between_epochs_gets_its_pixels(tmp_path, tiny_model):
    def unfreeze(trainer, module):
        module.model.model.visual.requires_grad_(trainer.current_epoch > 0)

    folder, rows = tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 2, image_every=1)
    options, callbacks = {"lora": None, "freeze": ["vision"]}, [LambdaCallback(on_train_epoch_start=unfreeze)]
    seen = fit(folder, rows, options=options, callbacks=callbacks, data={"num_workers": 1})
    assert seen.epochs[0] == seen.epochs[1] and entries()


def test_a_subclass_that_gets_the_batch_gets_its_pixels(tmp_path, tiny_model):
    class Brighter(FineTuner):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"pixel_values": batch["pixel_values"] + 1}

    fit(tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 1, image_every=1), Brighter)
    assert not entries()
    with pytest.raises(ConfigError, match="size in GB"):
        FineTuner("unread", feature_cache="all")


def test_the_policy_uses_the_features_of_the_references_pass(tmp_path, tiny_model, caplog):
    folder, rows = tiny_model("qwen2_vl"), write_rows(tmp_path / "rows.jsonl", pair_rows(tmp_path, 3))
    run = dict(tuner=PreferenceTuner, data={"objective": "preference"}, max_epochs=1)
    seen = fit(folder, rows, **run)
    shutil.rmtree(entries()[0].parents[2] / "reference")
    expected = fit(folder, rows, options={"feature_cache": False}, **run)
    assert 2 * seen.epochs[0] == expected.epochs[0] and "has changed" not in caplog.text
    assert_same_steps(seen, expected)


def fit_under_each_strategy(folder, rows):
    def blind_one_rank(trainer, module):
        """The second rank finds no entry, and the first finds what it can."""
        cached_features.read_and_touch = bounded_folder.read_and_touch if trainer.is_global_zero else lambda _: None

    adapters, projector = {"gradient_checkpointing": True}, {"lora": None, "freeze": ["vision"]}
    cases = [("ddp", projector, 1), ("fsdp2", adapters, 1), ("fsdp2", projector, 2), ("fsdp", adapters, 1)]
    for strategy, options, peers in cases:
        data = {"val_mixture": rows, "allow_overlap": True, "context_parallel": peers}
        run = dict(strategy=strategy, limit_val_batches=1, data=data)
        expected = fit(folder, rows, options=options | {"feature_cache": False}, **run)
        seen = fit(
            folder, rows, options=options, callbacks=[LambdaCallback(on_train_epoch_start=blind_one_rank)], **run
        )
        assert_same_steps(seen, expected)
        assert torch.distributed.get_rank() == 1 or seen.epochs[1] < expected.epochs[1], (strategy, peers)


def test_two_ranks_have_the_uncached_gradients_under_ddp_and_fsdp(tmp_path, tiny_model):
    on_ranks(fit_under_each_strategy, tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 5, image_every=2))


def test_inspect_says_what_the_cache_takes_and_saves(warm):
    _, data = warm
    [note] = [note for note in inspect_data(data, max_epochs=4).notes if "cache of features" in note]
    assert "save 75%" in note
    in_16_bits = sum(bounded_folder.read_and_touch(path)[0]["0"].nbytes for path in entries()) / 2
    assert float(note.split("about ")[1].split(" kB")[0]) * 1e3 == pytest.approx(in_16_bits, rel=0.2)
    assert any("would keep nothing" in note for note in inspect_data(data, max_epochs=1).notes)
