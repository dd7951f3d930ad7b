"""Models that have no transformers processor or config. The oracle is torch's causal attention on each sample alone."""

import copy
import json
import runpy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torchvision.transforms.functional import to_tensor

from mm_datamodule import (
    Family,
    MultimodalDataModule,
    PackingCollator,
    PaddingCollator,
    batch_loss,
    packed_attention,
    use_packed_attention,
    verify_packing,
)
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.types.sample import Sample
from tests import tiny
from tests.lightning_parts import quiet_trainer, weights
from tests.media_files import write_audio, write_image, write_video
from tests.rows import chat, write_questions, write_rows

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
Patches, Model, Training = (EXAMPLE[name] for name in ("Patches", "Model", "Training"))


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(tiny.build("llama")[1])
    tokenizer.add_tokens(["<image>", "<video>", "<sound>", "<row>"], special_tokens=True)
    return tokenizer


def data_of(family, rows, **settings):
    return MultimodalDataModule(processor=family, mixture=rows, **{"max_length": 512, "num_workers": 0} | settings)


def attention_as(model, attend):
    return mock.patch.dict(type(model.layers[0]).forward.__globals__, packed_attention=attend)


def causal(query, key, value, batch):
    return scaled_dot_product_attention(query, key, value, is_causal=True)


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(
    "settings", [{}, {"share_prefixes": True}, {"batching": "pad", "micro_batch_size": 6}, {"batching": "stream"}]
)
def test_packs_trees_and_padded_batches_equal_each_sample_alone(tokenizer, tmp_path, settings):
    rows = write_questions(tmp_path / "rows.jsonl", images=2, questions=3, prompt_words=12)
    data, model = data_of(Patches(tokenizer), rows, **settings), Model(tokenizer).double()
    [batch] = data.train_dataloader()
    info = data.batch_info(0)
    assert (len(info.samples), info.shared_tokens > 0) == (6, "share_prefixes" in settings)
    batch["pixel_values"] = batch["pixel_values"].double()

    total, count = 0, 0
    for row in map(json.loads, Path(rows).read_text().splitlines()):
        whole = tokenizer.apply_chat_template(row["messages"], tokenize=False).rstrip()
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], tokenize=False, add_generation_prompt=True)
        ids, first = (
            tokenizer.encode(one.replace("<image>", "<image>" * 16), add_special_tokens=False)
            for one in (whole, prompt)
        )
        pixels = to_tensor(Image.open(tmp_path / row["images"][0]).resize((64, 64)))[None].double()
        with attention_as(model, causal):
            logits = model(torch.tensor([ids]), torch.arange(len(ids))[None], pixels)[0]
        total += cross_entropy(logits[len(first) - 1 : -1], torch.tensor(ids[len(first) :]), reduction="sum")
        count += len(ids) - len(first)
    loss = batch_loss(model, batch, info)
    torch.testing.assert_close(loss.double(), total / count, rtol=1e-6, atol=0)
    torch.testing.assert_close(gradient(model, loss), gradient(model, total / count), rtol=0, atol=1e-6)

    assert verify_packing(data, model).difference < 1e-6
    with attention_as(model, causal):
        assert verify_packing(data, model).passed == (settings.get("batching") == "pad")


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("layout", ["pack", "tree", "left", "right"])
def test_attention_takes_grouped_heads_a_scale_and_a_window(layout, window):
    paths = [torch.tensor(ids) for ids in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7], [1, 8, 9])]
    samples = [
        Sample({"input_ids": ids}, shared=n * (layout == "tree")) for ids, n in zip(paths, (0, 4, 1), strict=True)
    ]
    is_padded = layout in ("left", "right")
    batch = (PaddingCollator(padding_side=layout) if is_padded else PackingCollator(pad_to_multiple_of=4))(samples)
    table = torch.randn(10, 8, 4, generator=torch.Generator().manual_seed(0))

    def states(ids):
        return table[ids].transpose(1, 2).split([4, 2, 2], 1)

    together = packed_attention(*states(batch["input_ids"]), batch, scale=0.3, window=window).transpose(1, 2)
    alone = []
    for ids, sample in zip(paths, samples, strict=True):
        seen = torch.ones(len(ids), len(ids), dtype=torch.bool).tril().triu(1 - (window or 99))
        output = scaled_dot_product_attention(*states(ids[None]), seen, scale=0.3, enable_gqa=True)
        alone.append(output[0].transpose(0, 1)[sample.shared :])
    torch.testing.assert_close(together[batch["input_ids"] > 0], torch.cat(alone))


def test_attention_refuses_a_batch_that_does_not_describe_its_tokens():
    samples = [Sample({"input_ids": torch.arange(4)}), Sample({"input_ids": torch.arange(4)}, shared=2)]
    tree, pack = PackingCollator()(samples), PackingCollator()(samples[:1] * 2)
    holes = {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]])}
    for batch, queries, keys, message in [
        ({name: value for name, value in tree.items() if torch.is_tensor(value)}, 6, 6, "cannot tell the samples"),
        (pack, 9, 9, "add or remove no token"),
        (tree, 9, 9, "of 9 tokens"),
        (holes, 6, 6, "not within it"),
        (pack, 1, 8, "To generate with a cache"),
    ]:
        with pytest.raises(ConfigError, match=message):
            packed_attention(torch.zeros(1, 1, queries, 4), *torch.zeros(2, 1, 1, keys, 4), batch)


class Everything(Family):
    """Images in rows of patches, a token for each frame, and one for each half second of sound."""

    placeholders = {"image": "<image>", "video": "<video>", "audio": "<sound>"}  # noqa: RUF012
    sampling_rate, patch = 8000, 40

    def media_tokens(self, kind, size):
        if kind == "image":
            return ("<image>" * (size[0] // self.patch) + "<row>") * (size[1] // self.patch)
        return size[2] if kind == "video" else size[0] // 4000

    def media_tensors(self, kind, content):
        if kind == "image":
            return {"image": nn.functional.avg_pool2d(to_tensor(content), self.patch).flatten(1).T}
        if kind == "video":
            return {"video": torch.stack([to_tensor(frame).mean((1, 2)) for frame in content])}
        return {"sound": torch.from_numpy(content).unfold(0, 4000, 4000)[:, 100:103]}


class AroundLlama(nn.Module):
    """As VILA is: towers of its own, which feed a transformers language model."""

    def __init__(self, tokenizer):
        super().__init__()
        self.llm = tiny.build("llama")[0]
        self.llm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        self.ids = {name: tokenizer.convert_tokens_to_ids(f"<{name}>") for name in ("image", "video", "sound")}
        self.towers = nn.ModuleDict({name: nn.Linear(3, tiny.HIDDEN) for name in self.ids})
        use_packed_attention(self)

    def forward(self, input_ids, **batch):
        states = self.llm.get_input_embeddings()(input_ids)
        for name in self.ids.keys() & batch.keys():
            states[input_ids == self.ids[name]] = self.towers[name](batch.pop(name))
        return self.llm(inputs_embeds=states, **batch)


@pytest.fixture
def mixed_rows(tmp_path):
    write_image(tmp_path / "a.png", 130, 90), write_image(tmp_path / "tiny.png", 20, 20)
    write_video(tmp_path / "a.mp4"), write_audio(tmp_path / "a.wav", seconds=1.7)
    rows = [chat(question, "A cat.", ["a.png"]) for question in ("What?", "Who?")] + [chat("?", "!", ["tiny.png"])]
    rows += [chat("<video>What?", "A dog.") | {"videos": ["a.mp4"]}, chat("<audio>?", "Two.") | {"audios": ["a.wav"]}]
    return write_rows(tmp_path / "rows.jsonl", rows)


def test_images_video_and_sound_reach_a_transformers_language_model_in_trees(tokenizer, mixed_rows):
    data = data_of(Everything(tokenizer), mixed_rows, share_prefixes=True, max_bad_fraction=1, video={"max_frames": 3})
    [batch] = data.train_dataloader()
    assert (len(batch["image"]), len(batch["video"]), len(batch["sound"])) == (6, 3, 3)
    assert tokenizer.decode(batch["input_ids"][0]).count("<image><image><image><row>" * 2) == 1
    assert sorted(sample.row for sample in data.batch_info(0).samples) == [1, 2, 4, 5]  # the tiny image has no token
    result = verify_packing(data, AroundLlama(tokenizer))
    assert result.passed and result.sharing and result.media == ("audio", "image", "video")


def test_every_rank_calls_every_tower_and_fillers_change_no_loss(tokenizer, mixed_rows):
    model, settings = AroundLlama(tokenizer), {"max_bad_fraction": 1, "video": {"max_frames": 3}}
    [whole] = data_of(Everything(tokenizer), mixed_rows, **settings).train_dataloader()
    ranks = [data_of(Everything(tokenizer), mixed_rows, data_parallel=(rank, 2), **settings) for rank in range(2)]
    batches = [batch for data in ranks for batch in data.train_dataloader()]
    assert [batch.keys() >= model.ids.keys() for batch in batches] == [True, True]
    torch.testing.assert_close(sum(model(**batch).loss for batch in batches) / 2, model(**whole).loss)


def test_another_count_of_tokens_gives_another_index_and_a_template_may_be_replaced(tokenizer, mixed_rows):
    def patches(patch, **settings):
        family = Everything(tokenizer)
        family.patch = patch
        [batch] = data_of(family, mixed_rows, max_bad_fraction=1, **settings).train_dataloader()
        return len(batch["image"]), tokenizer.decode(batch["input_ids"][0])

    assert (patches(40)[0], patches(20)[0]) == (2 * 6, 2 * 24 + 1)
    template = "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    assert "USER: <video>" in patches(40, chat_template=template)[1]
    assert tokenizer.chat_template != template


def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(tokenizer, tmp_path):
    rows, start = write_questions(tmp_path / "rows.jsonl", prompt_words=0), Model(tokenizer)
    data = partial(data_of, Patches(tokenizer), rows, max_length=128, share_prefixes=True)
    whole, first, second = (Training(copy.deepcopy(start)) for _ in range(3))
    quiet_trainer(max_steps=4).fit(whole, datamodule=data())
    (trainer := quiet_trainer(max_steps=2)).fit(first, datamodule=data())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    quiet_trainer(max_steps=4).fit(second, datamodule=data(), ckpt_path=tmp_path / "last.ckpt")
    assert torch.equal(weights(second), weights(whole))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"placeholders": {"image": "<img>"}}, r"tokenizer.add_tokens\(\['<img>'\]"),
        ({"placeholders": {"images": "<image>"}}, "a token of its own"),
        ({"media_tokens": Family.media_tokens}, "needs a method media_tokens"),
        ({"media_tokens": lambda self, kind, size: size[0] / 7}, "whole number of tokens"),
        ({"media_tensors": lambda self, kind, content: to_tensor(content)}, "arguments by name"),
    ],
)
def test_a_faulty_family_is_refused_with_the_remedy(tokenizer, tmp_path, members, message):
    rows = write_questions(tmp_path / "rows.jsonl", images=1, questions=1)
    with pytest.raises(ConfigError, match=message):
        list(data_of(type("Faulty", (Patches,), members)(tokenizer), rows).train_dataloader())


def test_a_streamed_resume_notices_other_media_tokens(tokenizer, tmp_path):
    class OneMore(Patches):
        def media_tokens(self, kind, size):
            return super().media_tokens(kind, size) + 1

    rows = write_questions(tmp_path / "rows.jsonl", images=1, questions=1)
    state = data_of(Patches(tokenizer), rows, batching="stream").train_dataloader().state_dict()
    data_of(Patches(tokenizer), rows, batching="stream").load_state_dict(state)
    with pytest.raises(DataError, match="media_tokens' fingerprint was"):
        data_of(OneMore(tokenizer), rows, batching="stream").load_state_dict(state)
