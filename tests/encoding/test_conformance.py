"""What every family must do. The oracles are the stock processor, and the model on one sample at a time."""

import pickle
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from itertools import combinations

import pytest
import torch

from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.batching.num_items import teach_num_items
from mm_datamodule.encoding.encoder import EncodeOptions
from mm_datamodule.encoding.families import media_towers
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.attention import use_packed_attention
from mm_datamodule.types.conversation import EncodedRow
from tests import tiny
from tests.encoding.oracle import (
    END_OF_TURN,
    OPTIONS,
    chat,
    encoder_of,
    gradients,
    image,
    labelled_texts,
    sound,
    stock_fields,
    summed_loss,
    unlike_conversations,
    video,
)

MULTIMODAL = [family for family in tiny.FAMILIES if tiny.KINDS[family]]
ODD_SIZES = [(1, 1), (2, 3), (13, 14), (27, 29), (31, 33), (63, 65), (97, 31), (31, 97), (333, 500), (1000, 6)]
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


def odd_conversations(family):
    kinds = tiny.KINDS[family]
    rows = [chat("naïve 猫 🐈\n\n", "  白い 🐈\n", system="you see")]
    if "image" in kinds:
        # We enlarge what Mistral 3's processor gives one token or none, on which its model fails.
        sizes = [size for size in ODD_SIZES if family != "mistral3" or 16 < max(size) < 1000]
        # LFM2-VL's processor fails on an image that is thinner than its number of tokens, so we stretch that.
        sizes = [size for size in sizes if family != "lfm2_vl" or max(size) < 1000]
        rows += [chat(["see\n", image(*size), "\nthis"], "yes") for size in sizes]
        rows.append(chat([image(50, 20), image(20, 50), image(17 if family == "mistral3" else 7, 7)], "three"))
    if "video" in kinds:
        rows += [chat(["a", video(*size, fps=fps), "b"], "yes") for size, fps in [((85, 57), 0.05), ((61, 150), 30.0)]]
    if "audio" in kinds:
        rows += [chat([sound(seconds)], "yes") for seconds in (0.07, 0.0701, 0.0801, 0.09, 0.1001, 1.2345)]
    return rows


def model_for_packs(family):
    """The stock model, unless that would refuse a pack."""
    model = tiny.build(family)[0]
    if family in tiny.HYBRIDS:
        use_packed_attention(model)
    return model


@cache
def encoded(family):
    """Our samples, and the processor's fields for the same conversations."""
    rows, encoder = unlike_conversations(family), encoder_of(family)
    return [encoder.encode(row, OPTIONS) for row in rows], [stock_fields(encoder.processor, row) for row in rows]


def run_alone(model, family):
    """Each sample's logits, and the mean loss over all their label tokens with its gradients."""
    samples, fields = encoded(family)
    logits = [model(**own).logits[0] for own in fields]
    loss = sum(summed_loss(own, sample.tokens["labels"]) for own, sample in zip(logits, samples, strict=True))
    loss = loss / sum(sample.label_tokens for sample in samples)
    return [own.detach() for own in logits], loss.detach(), gradients(model, loss)


@cache
def alone(family):
    return run_alone(tiny.build(family)[0], family)


def check_batch(model, family, collator, samples, expected):
    logits, loss, expected_gradients = expected
    output = model(**encoder_of(family).rules.finish(collator(samples)))
    packed = isinstance(collator, PackingCollator)
    places = [(0, start) for start in collator.segments(samples)[0]] if packed else [(row, 0) for row in range(99)]
    for own, (row, start) in zip(logits, places, strict=False):
        close(output.logits[row, start : start + len(own)], own)
    close(output.loss, loss)
    difference = gradients(model, output.loss) - expected_gradients
    assert difference.norm() < 1e-4 * expected_gradients.norm()


@every_family
def test_counts_tokens_and_tensors_are_the_stock_processors(family):
    encoder = encoder_of(family)
    rows = odd_conversations(family) + unlike_conversations(family)
    for row, layout in zip(rows, encoder.measure(rows, OPTIONS), strict=True):
        sample, expected = encoder.encode(row, OPTIONS), stock_fields(encoder.processor, row)
        assert sample.layout() == layout
        fields = encoder.rules.to_fields(sample)
        assert fields["input_ids"].tolist() == expected["input_ids"][0].tolist()
        assert family == "lfm2_vl" or expected.pop("pixel_attention_mask", torch.ones(1)).all()
        assert fields.keys() - {"labels", "position_ids"} == expected.keys()
        for name, values in expected.items():
            if "omni" in family and name in ("input_features", "feature_attention_mask"):
                frames = fields[name].shape[-1]
                assert not expected["feature_attention_mask"][:, frames:].any()
                real = expected["feature_attention_mask"][:, :frames].bool()
                close(fields[name].transpose(1, -1)[real], values[..., :frames].transpose(1, -1)[real])
            elif name == "pixel_values" and type(encoder.processor.image_processor).__name__.endswith("Pil"):
                # An old torchvision makes transformers choose this processor, which normalises in another order.
                torch.testing.assert_close(fields[name], values, rtol=0, atol=3e-7)
            elif "second" in name:
                close(fields[name], values)
            else:
                assert torch.equal(
                    fields[name], values[0] if name in sample.tokens or name == "attention_mask" else values
                )


@every_family
def test_labels_are_the_answers_and_their_end_of_turn_tokens(family):
    for row, sample in zip(unlike_conversations(family), encoded(family)[0], strict=True):
        answers = [message.parts[0] + END_OF_TURN[family] for message in row.messages if message.role == "assistant"]
        assert [text.removeprefix(" ") for text in labelled_texts(encoder_of(family).tokenizer, sample)] == answers


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "packed"])
@every_family
def test_a_pack_equals_its_samples_alone(family, attention, mode):
    model = tiny.build(family, "eager" if attention == "eager" else "sdpa")[0].train(mode == "train")
    if attention == "packed":
        use_packed_attention(model)
    encoder_of(family).check_packable()
    collator = PackingCollator(encoder_of(family).rules, pad_to_multiple_of=16 if mode == "train" else 1)
    is_refused = family in tiny.HYBRIDS and attention != "packed"
    with pytest.raises(ConfigError, match="use_packed_attention") if is_refused else nullcontext():
        check_batch(model, family, collator, encoded(family)[0], alone(family))


@pytest.mark.parametrize(("attention", "mode"), [("eager", "eval"), ("sdpa", "train"), ("packed", "train")])
@every_family
def test_a_padded_batch_equals_its_samples_alone(family, attention, mode):
    model = tiny.build(family, "eager" if attention == "eager" else "sdpa")[0].train(mode == "train")
    if attention == "packed":
        use_packed_attention(model)
    check_batch(model, family, PaddingCollator(encoder_of(family).rules), encoded(family)[0], alone(family))


@every_family
def test_a_pack_of_text_alone_keeps_its_samples_apart(family):
    samples = encoded(family)[0][-2:]
    batch = PackingCollator(encoder_of(family).rules)(samples)
    close(model_for_packs(family)(**batch).logits[0, -len(samples[1]) :], alone(family)[0][-1])


@every_family
def test_the_loss_is_divided_by_num_items_in_batch(family):
    encoder, samples = encoder_of(family), encoded(family)[0][:2]
    teach_num_items(encoder)
    with torch.no_grad():
        batch = encoder.rules.finish(PackingCollator(encoder.rules)(samples))
        loss = model_for_packs(family)(**batch, num_items_in_batch=123.5).loss
    total = sum(
        summed_loss(own, sample.tokens["labels"]) for own, sample in zip(alone(family)[0], samples, strict=False)
    )
    close(loss, total / 123.5)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_fillers_level_the_tower_calls_and_change_neither_loss_nor_gradients(family):
    encoder, kinds, model = encoder_of(family), tiny.KINDS[family], model_for_packs(family).train()
    collate = PackingCollator(encoder.rules)
    calls = Counter()
    for tower in {id(modules[0]): modules[0] for modules in media_towers(model).values()}.values():
        tower.register_forward_hook(lambda module, *_: calls.update([module]))

    def run(samples):
        calls.clear()
        return model(**encoder.rules.finish(collate(samples)), num_items_in_batch=10.0).loss

    samples = encoded(family)[0]
    assert fillers_for(samples, kinds, encoder.blank, encoder.rules) == []
    run(samples)
    all_calls = dict(calls)
    for present in ([samples[0]], [samples[1]]):
        loss = run(present)
        expected = gradients(model, loss)
        fillers = fillers_for(present, kinds, encoder.blank, encoder.rules)
        filled = run(present + fillers)
        assert calls == all_calls
        assert sum(map(len, fillers)) < 60
        close(filled, loss)
        close(gradients(model, filled), expected)
    if encoder.honours_num_items:
        for fillers in (
            fillers_for([], kinds, encoder.blank, encoder.rules),
            fillers_for([], (), encoder.blank, encoder.rules),
        ):
            assert not gradients(model, run(fillers)).any()


@every_family
def test_the_encoder_knows_whether_parameters_go_unused(family):
    encoder, model = encoder_of(family), tiny.build(family)[0]
    for count in range(min(2, len(tiny.KINDS[family])) + 1):
        for kinds in combinations(tiny.KINDS[family], count):
            samples = encoded(family)[0][-1:]
            batch = PaddingCollator(encoder.rules)(samples + fillers_for(samples, kinds, encoder.blank, encoder.rules))
            gradients(model, model(**encoder.rules.finish(batch)).loss)
            unused = any(parameter.grad is None for parameter in model.parameters() if parameter.requires_grad)
            assert encoder.leaves_parameters_unused(kinds) == unused, kinds


@pytest.mark.parametrize("family", MULTIMODAL)
def test_rows_that_came_encoded_mix_with_ours(family):
    encoder, (samples, fields) = encoder_of(family), encoded(family)
    mixed = list(samples)
    for index in range(1, len(samples), 2) if family != "idefics3" else [2]:
        row = EncodedRow(fields[index] | {"labels": samples[index].tokens["labels"]})
        mixed[index] = encoder.encode(row, OPTIONS)
        assert encoder.measure([row], OPTIONS) == [mixed[index].layout()]
        assert mixed[index].tokens.keys() == samples[index].tokens.keys()
        if family.startswith(("qwen2", "idefics3")):
            assert mixed[index].layout() == samples[index].layout()
    collator = PackingCollator(encoder.rules)
    check_batch(model_for_packs(family), family, collator, mixed, alone(family))


@pytest.mark.parametrize("family", MULTIMODAL)
def test_what_a_cut_leaves_has_the_whole_samples_logits_and_no_part_of_an_item(family):
    encoder, model = encoder_of(family), tiny.build(family)[0]
    only_hears = tiny.KINDS[family] == ("audio",)
    first, second = (sound(0.2), sound(0.3)) if only_hears else (image(40, 30), image(30, 50))
    third = sound(0.1) if only_hears else image(20, 20)
    row = chat("hello", "yes", [first, "one"], "a cat", [second, "two"], "a dog", [third], "a row")
    sample, fields = encoder.encode(row, OPTIONS), stock_fields(encoder.processor, row)
    text_ids = set(encoder.encode(chat("hello", "yes"), OPTIONS).tokens["input_ids"].tolist())
    media_ids = set(encoder.tokenizer.added_tokens_decoder) - text_ids
    with torch.no_grad():
        whole = model(**fields).logits[0]
        cuts = {len(cut): cut for item in sample.media for cut in (sample.cut(item.end - 1), sample.cut(item.end))}
        assert len(cuts) >= 4
        for length, cut in cuts.items():
            outside = [n for n in range(length) if not any(item.start <= n < item.end for item in cut.media)]
            assert not media_ids & set(cut.tokens["input_ids"][outside].tolist())
            close(model(**encoder.rules.finish(PaddingCollator(encoder.rules)([cut]))).logits[0], whole[:length])


@every_family
def test_prompts_are_the_stock_processors_and_generate_as_they_do_alone(family):
    encoder, model = encoder_of(family), tiny.build(family)[0]
    rows = unlike_conversations(family)[:3]
    options = EncodeOptions(video=OPTIONS.video, prompt_only=True)
    samples = [encoder.encode(row, options) for row in rows]
    assert encoder.measure(rows, options) == [sample.layout() for sample in samples]
    generate = partial(model.generate, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    together = generate(**encoder.rules.finish(PaddingCollator(encoder.rules, padding_side="left")(samples)))
    for row, sample, tokens in zip(rows, samples, together, strict=True):
        fields = stock_fields(encoder.processor, type(row)(row.messages[:-1]), prompt=True)
        assert "labels" not in sample.tokens
        assert tokens[-len(sample) - 2 :].tolist() == generate(**fields)[0].tolist()


@every_family
def test_a_pickled_encoder_gives_the_same_samples_and_key(family):
    encoder, row = encoder_of(family), unlike_conversations(family)[1]
    sample = encoder.encode(row, OPTIONS)
    copy = pickle.loads(pickle.dumps(encoder))
    assert copy.key == encoder.key
    torch.testing.assert_close(copy.encode(row, OPTIONS).tokens, sample.tokens)


@pytest.mark.parametrize("attention", ["sdpa", "packed"])
def test_a_pack_equals_its_samples_under_lora_with_gradient_checkpointing(attention):
    peft = pytest.importorskip("peft")
    family = "qwen2_5_vl"
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.build(family)[0], lora).train()
    expected = run_alone(model, family)
    model.activation_checkpointing_enable()
    if attention == "packed":
        use_packed_attention(model)
    check_batch(model, family, PackingCollator(encoder_of(family).rules), encoded(family)[0], expected)
    assert media_towers(model).keys() == {"image", "video"}
