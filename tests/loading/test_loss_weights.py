"""Loss weights and `loss_mean`, against the formula worked out on each sample alone with the stock processor."""

import json
import random
from functools import cache

import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from mm_datamodule import MultimodalDataModule, batch_loss, show_sample, use_packed_attention
from mm_datamodule.errors import ConfigError, DataError
from tests import tiny
from tests.media_files import write_image
from tests.rows import chat, numbered_rows, sentence, write_rows

FAMILY = "qwen2_vl"
SHARES = {"token": lambda n: 1, "sample": lambda n: 1 / n, "sqrt": lambda n: n**-0.5}
DATASET_WEIGHTS = {"plain": 1, "heavy": 2.5}


@cache
def models():
    (stock, processor), packed = tiny.build(FAMILY), tiny.build(FAMILY)[0]
    use_packed_attention(packed)
    return stock.eval(), packed.eval(), processor


def weighted_rows(folder, seed):
    rng, rows = random.Random(seed), []
    write_image(folder / "a.png", 56, 56)
    for number in range(5):
        messages = []
        for turn in range(1 + number % 3):
            parts = [{"type": "image"}] * (turn == 0 and number % 2) + [{"type": "text", "text": sentence(rng, 1, 5)}]
            key, weight = rng.choice(["weight", "loss_weight", "loss_scale"]), rng.choice([1, 0.5, 3, 0][: 3 + turn])
            answer = {"role": "assistant", "content": sentence(rng, 1, 12), key: weight}
            messages += [{"role": "user", "content": parts}, answer]
        rows.append(
            {"messages": messages, "images": ["a.png"][: number % 2], "sample_weight": rng.choice([1, 0.25, 2])}
        )
    return rows


def weight_of(message):
    return next(message[key] for key in ("weight", "loss_weight", "loss_scale") if key in message)


def label_losses(folder, row, part, max_length):
    """Return the weight and the loss of each of a sample's labels. `part` picks one answer, or with None all."""
    stock, _, processor = models()
    images = [Image.open(folder / name) for name in row["images"]] or None

    def encode(count, prompt=False):
        text = processor.apply_chat_template(row["messages"][:count], add_generation_prompt=prompt)
        return processor(text=text, images=images, return_tensors="pt")

    answers = [at for at, message in enumerate(row["messages"]) if at % 2 and weight_of(message)]
    answers = answers if part is None else [answers[part]]
    inputs = encode(answers[-1] + 1)
    losses = cross_entropy(stock(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none")
    found = []
    for at in answers:
        start, end = (
            encode(at, True)["input_ids"].shape[1],
            encode(at + 1)["input_ids"].shape[1] - 1,
        )  # less a line break
        weight = row["sample_weight"] * weight_of(row["messages"][at])
        found += [(weight, float(losses[place - 1])) for place in range(start, min(end, max_length))]
    return found


@pytest.mark.parametrize(
    ("loss_mean", "settings"),
    [
        ("token", {}),
        ("sample", {"max_length": 70, "overlong": "truncate"}),
        ("sqrt", {"batching": "bucket"}),
        ("sample", {"train_on": "each_answer", "share_prefixes": True}),
    ],
)
@torch.no_grad()
def test_a_steps_loss_is_the_formulas_on_any_ranks(tmp_path, tiny_model, loss_mean, settings):
    rows = {name: weighted_rows(tmp_path, seed) for seed, name in enumerate(DATASET_WEIGHTS)}
    datasets = {
        name: {"path": write_rows(tmp_path / f"{name}.jsonl", rows[name]), "loss_weight": weight}
        for name, weight in DATASET_WEIGHTS.items()
    }
    usual = {"mixture": "plain+heavy", "registry": {"datasets": datasets}, "global_batch_size": 4, "num_workers": 0}
    settings = usual | {"max_length": 160, "loss_mean": loss_mean} | settings

    def steps(ranks):
        losses, samples = {}, {}
        for rank in range(ranks):
            data = MultimodalDataModule(tiny_model(FAMILY), data_parallel=(rank, ranks), **settings)
            for number, batch in enumerate(data.train_dataloader()):
                info, step = data.batch_info(number), number // (4 // ranks)
                losses[step] = losses.get(step, 0) + float(batch_loss(models()[1], batch, info)) / 4
                samples.setdefault(step, []).extend(info.samples)
        return losses, samples

    losses, samples = steps(1)
    for step, loss in losses.items():
        total = count = 0
        for sample in samples[step]:
            part = sample.part if "train_on" in settings else None
            labels = label_losses(tmp_path, rows[sample.dataset][sample.index], part, settings["max_length"])
            share = SHARES[loss_mean](len(labels))
            total += DATASET_WEIGHTS[sample.dataset] * share * sum(weight * own for weight, own in labels)
            count += share * len(labels)
        assert loss == pytest.approx(total / count, rel=1e-5)
    assert steps(2)[0] == pytest.approx(losses, rel=1e-5)
    if settings["max_length"] == 70:
        assert any(sample.tokens == 70 for step in samples.values() for sample in step)


def infos_of(model, rows, tmp_path, **settings):
    usual = {"mixture": write_rows(tmp_path / "rows.jsonl", rows), "max_length": 64, "num_workers": 0}
    data = MultimodalDataModule(model, **usual | settings)
    return [data.batch_info(number) for number, _ in enumerate(data.train_dataloader())]


def test_every_batch_knows_that_some_row_has_a_weight(tmp_path, tiny_model):
    rows, model = [chat("a", "cat")] * 5, tiny_model(FAMILY)
    assert not any(info.has_weights or info.divisor for info in infos_of(model, rows, tmp_path))
    infos = infos_of(model, [*rows, rows[0] | {"loss_weight": "0.5"}], tmp_path, batching="pad")
    assert len(infos) == 6 and all(info.weighted for info in infos)


def test_tokenised_rows_and_streams_have_weights_too(tmp_path):
    rows = [row | {"loss_weight": 2 + number} for number, row in enumerate(numbered_rows(range(4)))]
    [info] = infos_of(None, rows, tmp_path, max_length=128, batching="stream", loss_mean="sample")
    assert info.divisor == pytest.approx(4)
    for sample in info.samples:
        assert sample.label_weights == ((sample.label_tokens, pytest.approx((2 + sample.index) / sample.label_tokens)),)


def test_under_train_on_all_a_question_may_have_a_weight(tmp_path, tiny_model):
    row = chat("the cat", "a dog") | {"loss_weight": 2}
    row["messages"][0]["weight"] = 0.25
    [info] = infos_of(tiny_model(FAMILY), [row], tmp_path, train_on="all")
    before, question, after = info.samples[0].label_weights
    assert (before[1], question, after[1]) == (2, (len(models()[2].tokenizer.encode("the cat")), 0.5), 2)
    data = MultimodalDataModule(tiny_model(FAMILY), mixture=str(tmp_path / "rows.jsonl"), max_length=64)
    assert "Loss weights: 2 on" in str(show_sample(data))


@pytest.mark.parametrize("family", ["llava", "glm4v"])
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_end_token_that_the_template_lacks_has_its_answers_weight(tmp_path, tiny_model, family, train_on):
    messages = chat("a", "the cat")["messages"] + chat("the", "a dog sits")["messages"]
    alone = [messages[:2], [messages[0], messages[1] | {"loss": False}, *messages[2:]]]
    messages = [message | {"weight": weight} for message, weight in zip(messages, (1, 2, 1, 3), strict=True)]
    model, settings = tiny_model(family), {"batching": "pad", "shuffle": False}
    counts = [info.label_tokens for info in infos_of(model, [{"messages": one} for one in alone], tmp_path, **settings)]
    [info] = infos_of(model, [{"messages": messages}], tmp_path, train_on=train_on, **settings)
    assert [run for run in info.samples[0].label_weights if run[1] != 1] == [(counts[0], 2), (counts[1], 3)]


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "heavy"])
def test_a_weight_that_is_no_number_from_0_up_is_an_error(tmp_path, tiny_model, weight):
    row = chat("a", "cat")
    on_a_message = {"messages": [row["messages"][0], row["messages"][1] | {"weight": weight}]}
    for bad in (row | {"loss_weight": weight}, on_a_message, numbered_rows([0])[0] | {"loss_weight": weight}):
        with pytest.raises(DataError, match="a weight must be a number of at least 0"):
            infos_of(tiny_model(FAMILY), [bad], tmp_path)
    with pytest.raises(ConfigError, match="loss_weight must be a number"):
        entry = {"path": str(tmp_path / "rows.jsonl"), "loss_weight": weight}
        infos_of(tiny_model(FAMILY), [row], tmp_path, mixture="rows", registry={"datasets": {"rows": entry}})


def test_weights_and_loss_mean_may_change_at_a_resume(tmp_path):
    def loader(**settings):
        entry = {"path": str(tmp_path / "rows.jsonl"), "loss_weight": settings.pop("loss_weight", 1)}
        registry = {"datasets": {"rows": entry}}
        data = MultimodalDataModule(mixture="rows", registry=registry, max_length=32, num_workers=0, **settings)
        return data.train_dataloader()

    write_rows(tmp_path / "rows.jsonl", numbered_rows(range(12)))
    next(batches := iter(first := loader()))
    (second := loader(loss_weight=3, loss_mean="sqrt")).load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest = [batch["input_ids"].tolist() for batch in batches]
    assert rest and [batch["input_ids"].tolist() for batch in second] == rest
