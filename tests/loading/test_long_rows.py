"""Rows past max_length. The oracles are the stock tokenizer and chat template, on the whole row."""

import copy
import random
import re
from collections import Counter
from itertools import pairwise

import pytest
import torch

from mm_datamodule import MultimodalDataModule, PackingDataLoader, inspect_data, show_sample, show_step
from mm_datamodule.encoding.text.tokens import TextTokenizer
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.sources import Source
from tests import tiny
from tests.loading.test_each_answer import conversation, samples_in
from tests.media_files import write_image
from tests.rows import chat, pair, sentence, write_rows


@pytest.fixture
def data_of(tmp_path, tiny_model):
    def build(rows, family="qwen2", options=None, **settings):
        path = tmp_path / "rows.jsonl"
        if rows is not None:
            write_rows(path, rows)
        registry = {"datasets": {"rows": {"path": str(path), **(options or {})}}}
        usual = {"mixture": "rows", "registry": registry, "max_length": 64, "num_workers": 0}
        return MultimodalDataModule(family and tiny_model(family), **usual | settings)

    return build


def in_order(data):
    return sorted(samples_in(data), key=lambda sample: (sample[0].index, sample[0].part))


def labels_in(samples):
    return [label for _, _, labels in samples for label in labels[1:] if label != -100]


def book(paragraphs, seed=0):
    rng = random.Random(seed)
    return "\n\n".join(sentence(rng, 1, 4) + "." for _ in range(paragraphs))


def tokenizer_of(family):
    processor = tiny.build(family)[1]
    return getattr(processor, "tokenizer", processor)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {}), ("llama", {"batching": "stream"}), ("qwen2", {"share_prefixes": True}), ("mistral", {})],
)
def test_each_token_of_a_document_is_labelled_once_and_only_its_last_piece_ends(data_of, family, settings):
    tokenizer = tokenizer_of(family)
    spelt = f"a cat {tokenizer.eos_token}\n\n" * 30 + "runs"
    texts = [book(300), "short", sentence(random.Random(0), 200), "猫🐈" * 90, "x" * 400, spelt]
    samples = in_order(data_of([{"text": text} for text in texts], family, **settings))
    assert max(info.tokens for info, _, _ in samples) <= 64
    for number, text in enumerate(texts):
        own = [sample for sample in samples if sample[0].index == number]
        assert labels_in(own) == [*tokenizer(text, split_special_tokens=True).input_ids[1:], tokenizer.eos_token_id]
        assert len({info.id for info, _, _ in own}) == 1


def test_a_document_is_divided_at_paragraphs_into_pieces_that_are_nearly_full(data_of):
    *pieces, _ = in_order(data_of([{"text": book(200)}], max_length=128))
    assert all(tokenizer_of("qwen2").decode(ids).endswith(".\n\n") for _, ids, _ in pieces)
    assert min(info.tokens for info, _, _ in pieces) >= 96


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_onevision", "gemma3"])
def test_each_image_of_an_interleaved_document_is_seen_once_with_the_text_after_it(tmp_path, data_of, family):
    rng, tokenizer = random.Random(0), tokenizer_of(family)
    texts = [f"Picture {number}: {sentence(rng, 3, 60)}." for number in range(8)]
    content = []
    for number, text in enumerate(texts):
        write_image(tmp_path / f"{number}.png", 56, 56, seed=number)
        content += [{"type": "image", "image": f"{number}.png"}, {"type": "text", "text": text}]
    whole = data_of([{"content": content}], family, max_length=4096)
    [expected], [batch] = samples_in(whole), whole.train_dataloader()
    data = data_of(None, family, max_length=expected[0].tokens // 3, batching="pad", shuffle=False)
    pieces = in_order(data)
    assert len(pieces) > 3
    assert tokenizer.decode(labels_in(pieces)) == tokenizer.decode(labels_in([expected]))
    assert all(labels[-1] != -100 for _, _, labels in pieces)
    if family != "llava_onevision":  # which tiles an image that is alone in its sample
        assert torch.cat([one["pixel_values"] for one in data.train_dataloader() if "pixel_values" in one]).equal(
            batch["pixel_values"]
        )


def test_images_that_no_piece_has_room_for_stop_the_run_and_fit_with_a_budget(tmp_path, data_of):
    write_image(tmp_path / "a.png", 112, 112)
    rows = [{"content": [{"type": "image", "image": "a.png"}] * 5 + [{"type": "text", "text": "a cat"}]}]
    for batching in ("pack", "stream"):
        with pytest.raises(DataError, match=r"(?s)40\.0% of the media.*image\.max_tokens"):
            list(data_of(rows, "qwen2_vl", batching=batching).train_dataloader())
    data = data_of(None, "qwen2_vl", share_prefixes=True, max_bad_fraction=0.5)
    [batch], [figures] = data.train_dataloader(), inspect_data(data).datasets
    assert (len(batch["image_grid_thw"]), figures.lost_media, figures.lost_labels) == (3, 2 / 5, 0)
    [batch] = data_of(None, "qwen2_vl", image={"max_tokens": 50}).train_dataloader()
    assert len(batch["image_grid_thw"]) == 5
    with pytest.raises(DataError, match=r"image\.max_tokens"):
        data_of(None, "qwen2_vl", max_length=16).setup("fit")


@pytest.mark.parametrize("settings", [{}, {"batching": "stream"}, {"num_workers": 1}])
def test_a_tokenised_document_goes_on_with_its_weights(data_of, settings):
    ids = list(range(1, 401))
    data = data_of([{"input_ids": ids, "loss_weight": [1] * 200 + [2] * 200}], None, max_length=10, **settings)
    pieces = in_order(data)
    assert labels_in(pieces) == ids[1:]
    assert all(before[1][-1] == after[1][0] for before, after in pairwise(pieces))
    weights = Counter()
    for info, _, _ in pieces:
        for count, weight in info.label_weights or [(info.label_tokens, 1)]:
            weights[weight] += count
    assert weights == {1: 199, 2: 200}


def test_the_wrapper_divides_a_document_around_its_images():
    ids = [1, 2, 3, 9, 9, 4, 5, 6, 7, 9, 9, 8]
    sample = {"input_ids": ids, "labels": [-100 if n == 9 else n for n in ids], "pixel_values": torch.rand(2, 3, 2, 2)}
    packs = list(PackingDataLoader([sample], 5, buffer_size=1, media_token_ids={"image": 9}))
    assert [label for pack in packs for label in pack["labels"][0].tolist() if label != -100] == [2, 3, 4, 5, 6, 7, 8]
    assert torch.cat([pack["pixel_values"] for pack in packs if "pixel_values" in pack]).equal(sample["pixel_values"])


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_book_is_read_and_tokenised_only_a_few_times(data_of, monkeypatch, batching):
    text, reads, characters = book(4000), [], []
    read, encode = Source._parse, TextTokenizer.encode
    monkeypatch.setattr(Source, "_parse", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(
        TextTokenizer, "encode", lambda own, texts: characters.extend(map(len, texts)) or encode(own, texts)
    )
    assert len(samples_in(data_of([{"text": text}], max_length=256, batching=batching))) > 60
    assert len(reads) < 10
    assert sum(characters) < 6 * len(text)


def test_a_datasets_length_bounds_judge_the_whole_document(data_of):
    rows = [{"text": book(count)} for count in (30, 300)]
    lengths = [len(tokenizer_of("qwen2")(row["text"]).input_ids) for row in rows]
    samples = samples_in(data_of(rows, options={"min_length": 65, "max_length": lengths[1] - 9}))
    assert len(labels_in(samples)) == lengths[0] > 65


def test_an_index_serves_another_max_length_only_if_no_document_passes_either(tmp_path, data_of):
    text = book(30)
    length = len(tokenizer_of("qwen2")(text).input_ids)
    data_of([{"text": text}])
    for settings, labels, indexes in [
        ({"max_length": 1000}, length, 1),
        ({"max_length": 2000}, length, 1),
        ({"max_length": 32, "overlong": "truncate"}, 31, 1),
        ({"max_length": 32}, length, 2),
        ({"max_length": 46, "pad_to_multiple_of": 8}, length, 3),
    ]:
        assert len(labels_in(samples_in(data_of(None, **settings)))) == labels
        assert len(list(tmp_path.glob("cache/index/*/index*.arrays"))) == indexes


@pytest.mark.parametrize("settings", [{}, {"batching": "stream"}, {"train_on": "all"}, {"train_on": "each_answer"}])
def test_a_conversation_ends_after_its_last_whole_answer(data_of, settings):
    rng, tokenizer = random.Random(0), tokenizer_of("qwen2")
    rows, expected = [conversation(rng, 12) for _ in range(6)], []
    for row in rows:
        ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
        ends = [place + 1 for place, token in enumerate(ids[:100]) if token == tokenizer.eos_token_id][1::2]
        expected.append(ids[: ends[-1]])
    last = {info.index: ids for info, ids, _ in in_order(data_of(rows, max_length=100, max_bad_fraction=1, **settings))}
    assert [tokenizer.decode(ids).rstrip() for ids in last.values()] == list(map(tokenizer.decode, expected))


def test_a_pair_with_a_side_that_does_not_fit_is_lost_whole(data_of):
    rows = [pair("a", "red", "blue"), pair("the", "red", "blue " * 70)]
    settings = {"objective": "preference", "micro_batch_size": 2}
    assert [info.index for info, _, _ in samples_in(data_of(rows, max_bad_fraction=1, **settings))] == [0, 0]
    with pytest.raises(DataError) as stop:
        data_of(None, **settings).setup("fit")
    assert "window" not in str(stop.value)
    advised = int(re.search(r"Raise max_length to (\d+)", str(stop.value))[1])
    assert len(samples_in(data_of(None, max_length=advised, **settings))) == 4


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_large_loss_stops_the_run_with_the_least_max_length_that_keeps_99_percent(data_of, batching):
    rng = random.Random(0)
    rows = [conversation(rng, turns) for turns in range(1, 15)]
    labels = len(labels_in(samples_in(data_of(rows, max_length=2048))))
    kept = len(labels_in(samples_in(data_of(None, max_bad_fraction=1))))
    with pytest.raises(DataError, match=rf"(?s)'rows'.*loses {1 - kept / labels:.1%} of the labels.*window") as stop:
        samples_in(data_of(None, batching=batching))
    advised = int(re.search(r"Raise max_length to (\d+), which would keep 99%", str(stop.value))[1])
    assert len(labels_in(samples_in(data_of(None, batching=batching, max_length=advised)))) >= 0.99 * labels
    with pytest.raises(DataError, match="loses"):
        samples_in(data_of(None, batching=batching, max_length=advised - 1))


def test_the_advised_length_for_many_answers_does_not_count_reasoning_that_is_dropped(data_of):
    with pytest.raises(DataError) as stop:
        data_of([conversation(random.Random(0), 60, "field")], max_length=200).setup("fit")
    advised = int(re.search(r"Raise max_length to (\d+)", str(stop.value))[1])
    longest = max(info.tokens for info, _, _ in samples_in(data_of(None, max_length=advised)))
    assert advised < 1.05 * longest


def test_a_stream_stops_long_before_its_end(data_of):
    batches = iter(data_of([conversation(random.Random(0), 12)] * 2000, batching="stream").train_dataloader())
    with pytest.raises(DataError, match="so far"):
        next(batches)


def test_setup_and_inspect_give_the_shares_that_are_lost_in_each_split(tmp_path, data_of, caplog):
    write_image(tmp_path / "a.png", 112, 112)
    turn = chat("what?", "a cat", ["a.png"])
    rows = [{key: value * 4 for key, value in turn.items()}]
    whole = samples_in(data_of(rows, "qwen2_vl", max_length=2048))[0][0].tokens
    settings = {"val_mixture": "rows", "max_length": whole - 5}
    report = inspect_data(data_of(None, "qwen2_vl", **settings))
    assert [(one.lost_labels, one.lost_media) for one in (*report.datasets, *report.validation)] == [(0.25, 0.25)] * 2
    assert "25.0% of the labels and 25.0% of the media" in " ".join(str(report).split())
    assert len(report.problems) == 2
    data_of(None, "qwen2_vl", max_bad_fraction=0.3, **settings).setup("fit")
    for split in ("train", "val"):
        assert f"'rows', in the {split} data: max_length={whole - 5} loses 25.0% of the labels and" in caplog.text


def numbered_turns(turns, agent=False):
    rng = random.Random(0)
    messages = [{"role": "system", "content": sentence(rng, 12)}, {"role": "user", "content": "Q0 first"}]
    for number in range(turns):
        answer = {"role": "assistant", "content": f"A{number} {sentence(rng, 1, 5)}"}
        if agent:
            answer["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
        messages += [answer, {"role": "tool" if agent else "user", "content": f"Q{number + 1} {sentence(rng, 1, 5)}"}]
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} if agent else {}
    return {"messages": messages[:-1], **tools}


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (False, {}),
        (True, {"share_prefixes": True}),
        (False, {"train_on": "each_answer"}),
        (True, {"batching": "stream"}),
    ],
)
def test_windows_train_each_answer_once_behind_the_beginning_and_all_recent_turns_that_fit(data_of, agent, settings):
    tokenizer, row = tokenizer_of("qwen2"), numbered_turns(40, agent)
    messages = row["messages"]

    def written(first, last):
        kept = messages[:2] + messages[first : 2 * last + 3]
        return tokenizer.apply_chat_template(kept, tools=row.get("tools"), tokenize=False).rstrip()

    windows = in_order(data_of([row], overlong="window", max_length=300, micro_batch_size=16, **settings))
    assert labels_in(windows) == labels_in(samples_in(data_of(None, max_length=8192)))
    for _, ids, _ in windows:
        text = tokenizer.decode(ids).rstrip()
        answers = [int(number) for number in re.findall(r"A(\d+) ", text)]
        first = max(2 * answers[0] + 1 + agent, 2)
        assert text == written(first, answers[-1])
        assert first == 2 or len(tokenizer(written(max(first - 2, 2), answers[-1])).input_ids) > 300
    if "share_prefixes" in settings:
        pinned = len(tokenizer(written(2, -1)).input_ids)
        assert sum(info.shared_tokens < pinned for info, _, _ in windows) == 1 < len(windows)


def test_windows_keep_each_answers_reasoning_and_lose_only_an_answer_that_fits_in_none(data_of):
    row = conversation(random.Random(0), 30, "field")
    row["messages"][21]["content"] = "cat " * 200
    data = data_of([row], overlong="window", max_length=160, max_bad_fraction=1)
    whole = in_order(data_of(None, max_length=8192))
    assert labels_in(in_order(data)) == labels_in(whole[:10] + whole[11:])
    assert inspect_data(data).datasets[0].lost_labels == whole[10][0].label_tokens / len(labels_in(whole))


def test_a_template_that_wants_turns_to_alternate_gets_two_questions_in_one(data_of):
    windows = in_order(data_of([numbered_turns(30)], "mistral", overlong="window", max_length=200))
    assert labels_in(windows) == labels_in(samples_in(data_of(None, "mistral", max_length=8192)))
    assert re.search(r"Q0 first\n\nQ\d", tokenizer_of("mistral").decode(windows[-1][1]))


def test_a_window_has_the_boxes_of_its_own_turns(tmp_path, data_of):
    write_image(tmp_path / "a.png", 100, 100)
    turns = [{"role": "user", "content": "Find <ref-object>."}, {"role": "assistant", "content": "<bbox>"}]
    objects = {"ref": [f"cat {n}" for n in range(12)], "bbox": [[n, n, 50, 50] for n in range(12)]}
    row = {"messages": [copy.copy(turn) for turn in turns * 12], "images": ["a.png"], "objects": objects}
    windows = in_order(data_of([row], "qwen2_vl", overlong="window", max_length=256))
    assert len(windows) > 2
    assert labels_in(windows) == labels_in(samples_in(data_of(None, "qwen2_vl", max_length=8192)))


def test_windows_are_refused_where_there_are_no_answers_to_tell_from_context(data_of):
    with pytest.raises(ConfigError, match="train_on"):
        data_of([numbered_turns(2)], overlong="window", train_on="all").setup("fit")
    with pytest.raises(ConfigError, match="overlong"):
        PackingDataLoader([], 8, overlong="window")


def test_show_gives_the_pieces_that_are_trained(data_of):
    data = data_of([{"text": book(40)}])
    shown, lengths = show_sample(data, 1), [info.tokens for info, _, _ in in_order(data)]
    assert [one.tokens for one in (shown, *shown.later)] == lengths
    assert all(one.tokens == lengths[one.part] and not one.notes for one in show_step(data, 1, pack=0).samples)
