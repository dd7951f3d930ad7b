import copy
import itertools
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from mm_datamodule import PackingCollator, PackingDataLoader, PaddingCollator
from mm_datamodule.errors import ConfigError, DataError
from tests import tiny
from tests.batching.samples import assert_close, logits_alone
from tests.processes import on_ranks


def numbered(*lengths):
    """Sample n is the token n + 1, repeated."""
    return [{"input_ids": [number + 1] * length} for number, length in enumerate(lengths)]


def contents(packs):
    return [
        [part.tolist() for part in pack["input_ids"][0].split(pack["cu_seq_lens_q"].diff().tolist())] for pack in packs
    ]


def with_image(patches=4, **fields):
    image = {"pixel_values": torch.ones(patches, 3), "image_grid_thw": [[1, 2, patches // 2]]}
    return {"input_ids": [1, 2, 9, 9, 3], "position_ids": torch.arange(5).repeat(3, 1), **image, **fields}


@pytest.mark.parametrize("collate", [None, list, PaddingCollator(), PaddingCollator(padding_side="left")])
def test_samples_lists_and_padded_batches_give_the_same_packs(collate):
    samples = numbered(6, 7, 4, 3, 2)
    loader = PackingDataLoader(DataLoader(samples, batch_size=2, collate_fn=collate) if collate else samples, 10)
    expected = [[[1] * 6, [3] * 4], [[2] * 7, [4] * 3], [[5] * 2]]
    assert contents(loader) == contents(loader) == expected


def test_the_budget_is_micro_batch_size_times_max_length_with_padding_inside_it():
    packs = PackingDataLoader(numbered(*[5] * 4), 6, micro_batch_size=3, pad_to_multiple_of=4)
    assert [pack["cu_seq_lens_q"].tolist() for pack in packs] == [[0, 5, 10, 15, 16], [0, 5, 8]]


@pytest.mark.parametrize(("lengths", "kept"), [((7, 7, 7), 2), ((7, 7, 5, 5), 4), ((), 0)])
def test_drop_last_drops_only_a_last_pack_that_is_not_full(lengths, kept):
    loader = PackingDataLoader(numbered(*lengths), 10, drop_last=True)
    assert sum(map(len, contents(loader))) == loader.consumed_samples == kept
    assert loader.dropped_samples == len(lengths) - kept


def test_it_counts_on_from_consumed_samples_skips_none_and_claims_no_length():
    loader = PackingDataLoader(numbered(5, 5, 5), 10, consumed_samples=100)
    assert [loader.consumed_samples for _ in loader] == [102, 103]
    assert not hasattr(loader, "__len__")


def test_an_endless_source_is_read_no_further_than_the_buffer():
    counter = itertools.count(1)
    next(iter(PackingDataLoader(({"input_ids": [n] * 5} for n in counter), 10, buffer_size=7)))
    assert next(counter) == 8


def test_an_oversized_sample_follows_overlong():
    samples = numbered(12, 3)
    assert contents(PackingDataLoader(samples, 10, micro_batch_size=2)) == [[[1] * 10, [1] * 3, [2] * 3]]
    assert contents(PackingDataLoader(samples, 10, micro_batch_size=2, overlong="truncate")) == [[[1] * 10, [2] * 3]]
    assert contents(PackingDataLoader(samples, 10, overlong="drop")) == [[[2] * 3]]
    with pytest.raises(DataError, match=r"12 tokens.*max_length"):
        list(PackingDataLoader(samples, 10, overlong="raise"))


def test_a_conversation_ends_after_a_whole_answer_and_a_large_loss_stops_the_run():
    short, long = ({"input_ids": [1, 2, 3, 4] * turns, "labels": [-100, -100, 3, 4] * turns} for turns in (2, 3))
    assert contents(PackingDataLoader([long, *[short] * 50], 11))[0] == [short["input_ids"]]
    with pytest.raises(DataError, match=r"(?s)33.3% of the labels so far, in 20 rows.*max_length to 12"):
        next(iter(PackingDataLoader(itertools.repeat(long), 11)))
    with pytest.raises(DataError, match=r"20.0% of the labels, in 1 row"):
        list(PackingDataLoader([long, short], 11))
    assert len(list(PackingDataLoader([long] * 30, 11, overlong="truncate"))) == 30


def test_a_cut_inside_an_image_takes_the_image_out():
    [pack] = PackingDataLoader([with_image()], 3, overlong="truncate", media_token_ids={"image": 9})
    assert pack["input_ids"].tolist() == [[1, 2]]
    assert "pixel_values" not in pack


def test_a_sample_that_a_cut_leaves_without_labels_is_dropped_and_counted():
    loader = PackingDataLoader([{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}], 2, overlong="truncate")
    assert not list(loader)
    assert loader.dropped_samples == 1


def test_a_batchs_other_fields_pass_through_even_where_their_length_matches():
    batch = PaddingCollator()(numbered(3, 2)) | {"size": [224, 448], "task": "ab", "num_items_in_batch": 3}
    batch |= {"ids": ["x", "y"], "weights": torch.tensor([[1, 2, 3], [4, 5, 0]]), "scale": torch.ones(2, 3)}
    [pack] = PackingDataLoader([batch, batch], 10, sample_fields=["ids"], token_fields=["weights"])
    assert (pack["size"], pack["task"], pack["ids"]) == ([224, 448], "ab", ["x", "y", "x", "y"])
    assert pack["weights"].tolist() == [[1, 2, 3, 4, 5] * 2]
    assert pack["scale"] is batch["scale"]
    assert "num_items_in_batch" not in pack


def test_a_passed_through_tensor_that_changes_is_refused_and_a_note_gets_a_warning():
    batch = PaddingCollator()(numbered(3, 2))
    with pytest.raises(DataError, match=r"'ids' differs.*sample_fields"):
        list(PackingDataLoader([batch | {"ids": torch.tensor([n, n + 1])} for n in (0, 2)], 10))
    with pytest.warns(UserWarning, match="'file' differs"):
        list(PackingDataLoader([batch | {"file": name} for name in "ab"], 10))


def test_patches_join_flat_or_stacked():
    for layout, shape in (("TND", (8, 3)), ("stacked", (2, 4, 3))):
        [pack] = PackingDataLoader([with_image(), with_image()], 10, vision_layout=layout)
        assert (pack["pixel_values"].shape, pack["image_grid_thw"].shape) == (shape, (2, 3))
    with pytest.raises(DataError, match="cannot be stacked"):
        list(PackingDataLoader([with_image(4), with_image(8)], 10, vision_layout="stacked"))


def test_a_text_pack_among_mrope_packs_has_four_rows_of_positions_too():
    packs = PackingDataLoader([*numbered(2, 3), with_image()], 5)
    assert [pack["position_ids"].shape for pack in packs] == [(4, 1, 5)] * 2


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen3_vl", "llama"])
def test_text_that_is_packed_for_no_named_model_is_kept_apart_by_a_stock_one(family, tmp_path):
    model, _ = tiny.build(family)
    samples = [{"input_ids": torch.arange(40, 40 + length)[None] + length} for length in (5, 3, 4)]
    [pack] = PackingDataLoader(samples, 12)
    torch.save(copy.deepcopy(pack), tmp_path / "pack.pt")
    moved = {name: v.to("cpu", copy=True) if torch.is_tensor(v) else v for name, v in pack.items()}
    [sent] = DataLoader(samples, 3, collate_fn=PackingCollator(), num_workers=family == "qwen2_vl")
    for batch in (moved, sent, torch.load(tmp_path / "pack.pt")):
        logits = model(**batch).logits
        assert type(logits) is torch.Tensor
        assert_close(logits[0], torch.cat(logits_alone(model, samples)))


@pytest.mark.slow
def test_such_positions_expand_to_four_rows_in_a_compiled_graph_too():
    positions = PackingCollator()(numbered(2, 1))["position_ids"]
    expand = torch.compile(lambda p: p[None, ...].expand(3, 1, -1) + p[:, :1], backend="aot_eager", fullgraph=True)
    assert expand(positions).tolist() == [[[0, 1, 0]]] * 4


def test_mindspeed_fields_come_only_on_request_and_leave_mrope_to_the_model():
    samples = [with_image(position_ids=None), *numbered(2)]
    [pack] = PackingDataLoader(samples, 10, mindspeed_fields=True)
    assert (pack["seqlens"].tolist(), pack["indices"].tolist()) == ([5, 2], list(range(7)))
    assert pack["attention_mask"].tolist() == [[1] * 7]
    assert "position_ids" not in pack
    assert not {"seqlens", "indices", "attention_mask"} & next(iter(PackingDataLoader(numbered(2), 10))).keys()
    with pytest.raises(ConfigError, match="M-RoPE"):
        list(PackingDataLoader(samples, 10))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors as Linux lists them")
def test_samples_from_workers_hold_no_file_descriptors_while_they_wait():
    samples = [{"input_ids": torch.tensor([n, n])} for n in range(150)]
    before = len(os.listdir("/proc/self/fd"))
    packs = iter(PackingDataLoader(DataLoader(samples, batch_size=None, num_workers=1), 4, buffer_size=100))
    next(packs)
    assert len(os.listdir("/proc/self/fd")) < before + 50


class Noisy(list):
    """Its images are augmented at random."""

    def __getitem__(self, number):
        return super().__getitem__(number) | {"pixel_values": torch.rand(1, 3, 2, 2), "loss_mask": [1] * 3}


def _rows_of_a_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(rank := dist.get_rank())
    samples = numbered(*[3] * 41)
    alike = [{"input_ids": [1, 2], "pixel_values": torch.full((1, 3, 2, 2), n), "row": n + 1} for n in range(41)]
    samples = [sample | {"row": sample["input_ids"][0]} for sample in samples]
    loaders = {
        "list": samples,
        "generator": iter(samples),
        "in order": DataLoader(samples, batch_size=None),
        "shuffled": DataLoader(samples, 2, shuffle=True, collate_fn=list, num_workers=1, persistent_workers=True),
        "augmented": DataLoader(Noisy(samples), 2, collate_fn=list),
        "own shard": DataLoader(samples[rank::2], 2, shuffle=True, collate_fn=list),
        "own shard of equal texts": alike[rank::2],
        "sampler": DataLoader(samples[:40], sampler=DistributedSampler(samples[:40]), collate_fn=list),
    }
    found = {}
    for name, loader in loaders.items():
        found[name] = []
        for pack in PackingDataLoader(loader, 6):
            has_loss = bool((pack["labels"] != -100).any())
            assert has_loss or "loss_mask" not in pack or not pack["loss_mask"].any()
            found[name] += pack["row"] * has_loss
    return found


@pytest.mark.slow
def test_two_ranks_get_each_row_once_whether_or_not_the_user_has_sharded_the_loader():
    first, second = on_ranks(_rows_of_a_rank, timeout=60)
    for name in first:
        assert sorted(first[name] + second[name]) == list(range(1, 41 if name == "sampler" else 42)), name
        assert abs(len(first[name]) - len(second[name])) <= 2, name


def test_lightning_trains_on_it_and_reshuffles_each_epoch():
    epochs = {}

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            epochs.setdefault(self.current_epoch, []).extend(batch["input_ids"][0].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            self.weight = torch.nn.Parameter(torch.ones(1))
            return torch.optim.SGD([self.weight])

    samples = numbered(*[2] * 8)
    source = DataLoader(samples, sampler=DistributedSampler(samples, 1, 0), collate_fn=list)
    lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(Recorder(), PackingDataLoader(source, 6))
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted([*range(1, 9)] * 2)


@pytest.mark.parametrize(
    "setting",
    [
        {"buffer_size": 0},
        {"vision_layout": "flat"},
        {"overlong": "cut"},
        {"consumed_samples": -1},
        {"pad_to_multiple_of": 16},
        {"media_token_ids": {"photo": 1}},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        PackingDataLoader([], 10, **setting)
