"""What the loader shares, from rows as users write them."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_datamodule import MultimodalDataModule, inspect_data, show_step, use_packed_attention, verify_packing
from mm_datamodule.encoding.media.items import MediaEncoder
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.media import fingerprint
from mm_datamodule.media.access import WatchedFile
from mm_datamodule.types.budgets import Limits
from tests import tiny
from tests.media_files import noise, write_audio, write_image, write_video
from tests.rows import chat, sentence, write_questions, write_rows


@pytest.fixture
def data_of(tiny_model):
    def build(mixture, family="qwen2_vl", **settings):
        usual = {"max_length": 1024, "num_workers": 0, "share_prefixes": True, "max_bad_fraction": 1}
        return MultimodalDataModule(family and tiny_model(family), mixture=mixture, **usual | settings)

    return build


def epoch_of(data, loader=None):
    return [(batch, data.batch_info(number)) for number, batch in enumerate(loader or data.train_dataloader())]


def assert_right(data, family="qwen2_vl"):
    model = tiny.build(family)[0]
    use_packed_attention(model)
    result = verify_packing(data, model)
    assert result.passed and result.difference < 1e-4
    return result


def test_a_prompt_and_each_image_are_computed_and_decoded_once(tmp_path, data_of):
    data = data_of(write_questions(tmp_path / "rows.jsonl"))
    loader = data.train_dataloader()
    with mock.patch.object(MediaEncoder, "load", autospec=True, side_effect=MediaEncoder.load) as load:
        [(batch, info)] = epoch_of(data, loader)
    assert load.call_count == len(batch["image_grid_thw"]) == 6
    assert sorted(sample.index for sample in info.samples) == list(range(24))
    assert batch["input_ids"].numel() == info.tokens - info.shared_tokens
    shares = Counter(sample.shared_tokens for sample in info.samples)
    assert [count for _, count in sorted(shares.items())] == [1, 5, 18]
    assert batch["num_items_in_batch"] == info.label_tokens == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "llava_onevision", "qwen3_vl", "qwen2_5_omni"])
def test_trees_of_every_kind_of_media_give_the_logits_of_each_sample_alone(tmp_path, data_of, family):
    rng, rows = random.Random(0), []
    pictures = [write_image(tmp_path / f"{seed}.png", 60, 50, seed=seed) and f"{seed}.png" for seed in range(4)]
    media = [{"images": names} for names in (pictures[:1], pictures[1:2], pictures[:2], pictures[:3], pictures[::3])]
    if "video" in tiny.KINDS[family]:
        write_video(tmp_path / "a.mp4")
        media.append({"videos": ["a.mp4"]})
    if "audio" in tiny.KINDS[family]:
        write_audio(tmp_path / "a.wav", 0.3)
        media.append({"audios": ["a.wav"]})
    for columns in media * 2:
        [(name, items)] = columns.items()
        rows.append(chat(f"<{name[:-1]}>" * len(items) + sentence(rng, 3), sentence(rng, 3)) | columns)
    data = data_of(write_rows(tmp_path / "rows.jsonl", rows), family, max_length=4096, video={"max_frames": 2})
    result = assert_right(data, family)
    assert result.samples == len(rows) and result.sharing >= len(media)
    assert "shared a prefix" in str(result)


def test_the_same_bytes_share_wherever_they_are_stored_and_other_budgets_do_not(tmp_path, data_of):
    write_image(tmp_path / "a.png", 200, 200)
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    embedded = {"image": [(tmp_path / "a.png").read_bytes()] * 2, "question": ["the cat", "a dog"], "answer": ["a"] * 2}
    pq.write_table(pa.table(embedded), tmp_path / "embedded.parquet")
    rows = write_rows(tmp_path / "rows.jsonl", [chat("red", "big", [name]) for name in ("a.png", "copy.png")])
    datasets = {"files": {"path": rows}, "embedded": {"path": str(tmp_path / "embedded.parquet")}}
    datasets["small"] = {"path": rows, "image": {"max_pixels": 100 * 100}}
    data = data_of("files+embedded+small", "llava", registry={"datasets": datasets})
    [(batch, info)] = epoch_of(data)  # LLaVA gives every image the same tokens, whatever the budget
    assert len(info.samples) == 6 and len(batch["pixel_values"]) == 2
    assert Counter(sample.dataset == "small" for sample in info.samples if sample.shared_tokens) == {False: 3, True: 1}


def video_row(question, name, **clip):
    user = {"role": "user", "content": [{"type": "video", "video": name, **clip}, {"type": "text", "text": question}]}
    return {"messages": [user, {"role": "assistant", "content": "red"}]}


def test_other_clips_of_one_video_do_not_share(tmp_path, data_of):
    write_video(tmp_path / "a.mp4")
    rows = [video_row(word, "a.mp4", video_start=at, video_end=at + 0.5) for at in (0, 0.5) for word in ("a", "the")]
    [(batch, info)] = epoch_of(data_of(write_rows(tmp_path / "rows.jsonl", rows)))
    assert len(info.samples) == 4 and len(batch["video_grid_thw"]) == 2


def noisy_video(path, seconds, changed=None):
    """Each frame takes the same number of bytes, so that a changed one leaves all others in their places."""

    def picture(number, width, height):
        return noise(width, height, number + 1000 * (number == changed))

    return write_video(path, 2 * seconds, 2, picture=picture, codec="rawvideo")


def test_videos_that_differ_only_between_the_sampled_bytes_are_both_trained(tmp_path, data_of):
    paths = [noisy_video(tmp_path / f"{name}.avi", 60, changed) for name, changed in (("a", None), ("b", 30))]
    assert len({fingerprint.fingerprint(path, Limits(), sampled=True) for path in paths}) == 1
    shutil.copy(paths[0], tmp_path / "copy.avi")
    clips = [video_row("a", f"{name}.avi", video_start=14, video_end=16) for name in ("a", "b", "copy")]
    [(batch, info)] = epoch_of(data_of(write_rows(tmp_path / "rows.jsonl", clips)))
    assert (len(info.samples), len(info.skipped), len(batch["video_grid_thw"])) == (3, 0, 2)


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_a_short_clip_does_not_read_its_whole_file(tmp_path, data_of, monkeypatch, kind):
    path = (
        write_audio(tmp_path / "a.wav", 600)
        if kind == "audio"
        else write_video(tmp_path / "a.mp4", 240, 2, 256, 192, picture=lambda n, w, h: noise(w, h, n))
    )
    shutil.copy(path, other := path.replace("a.", "b."))
    sizes, read = [], WatchedFile.read
    monkeypatch.setattr(WatchedFile, "read", lambda *args: sizes.append(len(got := read(*args))) or got)
    items = [{"type": kind, kind: Path(name).name, "start": 50, "end": 51} for name in (path, other)]
    answer = {"role": "assistant", "content": "a"}
    clips = [{"messages": [{"role": "user", "content": [item]}, answer]} for item in items]
    [(_, info)] = epoch_of(data_of(write_rows(tmp_path / "rows.jsonl", clips), "qwen2_5_omni"))
    assert info.shared_tokens > 10
    assert 0 < sum(sizes) < 2 * Path(path).stat().st_size


def test_a_document_inside_one_turn_is_shared_between_tokenised_rows_too(tmp_path, data_of):
    rng = random.Random(0)
    documents = [rng.choices(range(1, 99), k=200) for _ in range(3)]
    tails = [rng.choices(range(1, 99), k=12) for _ in range(12)]
    rows = [
        {"input_ids": documents[n % 3] + tail, "labels": [-100] * 206 + tail[6:], "token_type_ids": [int(n == 0)] * 212}
        for n, tail in enumerate(tails)
    ]
    [(batch, info)] = epoch_of(data_of(write_rows(tmp_path / "rows.jsonl", rows), None))
    assert batch["input_ids"].numel() == 4 * 200 + 12 * 12  # the first row differs in its token types
    assert not next(sample for sample in info.samples if sample.index == 0).shared_tokens


def test_when_the_row_that_holds_a_trunk_is_skipped_the_next_one_computes_it(tmp_path, data_of):
    path = write_questions(tmp_path / "rows.jsonl")
    data = data_of(path)
    [(_, before)] = epoch_of(data)
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    first = tmp_path / rows[before.samples[0].index]["images"][0]
    first.write_bytes(first.read_bytes()[:300])
    [(batch, info)] = epoch_of(data_of(path))
    assert len(info.skipped) == 4 and len(info.samples) == 20 and len(batch["image_grid_thw"]) == 5
    assert [sample.shared_tokens for sample in info.samples] == [0, *(s.shared_tokens for s in before.samples[5:])]
    assert assert_right(data_of(path)).samples == 20


def test_a_copy_of_an_image_that_is_replaced_after_indexing_is_not_trained_with_the_old_one(tmp_path, data_of):
    for name in ("a.png", "b.png"):
        write_image(tmp_path / name)
    path = write_rows(tmp_path / "rows.jsonl", [chat("red", "big", ["a.png"]), chat("blue", "small", ["b.png"])])
    assert epoch_of(data_of(path))[0][1].shared_tokens
    write_image(tmp_path / "b.png", seed=1)
    with pytest.raises(DataError, match=r"began with the same \d+ tokens and media as .*row \d.*index --clear"):
        epoch_of(data_of(path, on_bad_sample="raise"))


def test_validation_shares_too_and_has_each_of_its_rows_once(tmp_path, data_of):
    data = data_of(write_questions(tmp_path / "rows.jsonl", images=10), val_fraction=0.4, max_length=200)
    train, val = epoch_of(data), epoch_of(data, data.val_dataloader())
    assert sorted(sample.index for _, info in train + val for sample in info.samples) == list(range(40))
    assert all(batch["input_ids"].numel() <= 200 for batch, _ in train + val)
    assert sum(info.shared_tokens for _, info in val)


@pytest.mark.parametrize("batching", ["pad", "bucket", "stream"])
def test_other_batchings_are_refused_by_name(batching):
    with pytest.raises(ConfigError, match=f"share_prefixes needs batching=\"pack\", not '{batching}'"):
        MultimodalDataModule(mixture="rows.jsonl", max_length=8, batching=batching, share_prefixes=True)


@pytest.mark.parametrize("saved_with", [True, False])
def test_a_resume_with_sharing_switched_names_the_setting(tmp_path, data_of, saved_with):
    path = write_questions(tmp_path / "rows.jsonl")
    before = data_of(path, share_prefixes=saved_with)
    before.setup("fit")
    with pytest.raises(DataError, match=f"share_prefixes was {saved_with} and is {not saved_with}"):
        data_of(path, share_prefixes=not saved_with).load_state_dict(before.state_dict())


def test_inspect_and_show_tell_what_the_loader_shares_and_inspect_does_so_with_sharing_off_too(tmp_path, data_of):
    path = write_questions(tmp_path / "rows.jsonl", images=10)
    data = data_of(path, max_length=256)
    infos = [info for _, info in epoch_of(data)]
    tokens, shared = sum(info.tokens for info in infos), sum(info.shared_tokens for info in infos)
    on, off = inspect_data(data), inspect_data(data_of(path, max_length=256, share_prefixes=False))
    for report in (on, off):
        assert report.epoch.sharing.shared_tokens_fraction == shared / tokens > 0.5
        assert report.epoch.sharing.steps == len(infos)
    assert on.epoch.efficiency == (tokens - shared) / (256 * len(infos))
    assert off.epoch.steps > 2 * len(infos) and "share_prefixes, which is off" in str(off)
    assert inspect_data(data_of(path, share_prefixes=False), estimate_sharing=False).epoch.sharing is None
    assert " shared" in on.as_html()
    listed = [(row.row, row.shared_tokens) for row in show_step(data, 0).rows]
    assert listed == [(sample.row, sample.shared_tokens) for sample in infos[0].samples]
    assert "Earlier samples compute its first" in str(show_step(data, 0, pack=0))
