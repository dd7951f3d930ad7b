import pickle
from collections import Counter

import pytest
import torch
from torch.utils.data import Dataset

from mm_datamodule import MultimodalDataModule, PaddingCollator
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.loading import workers
from tests import tiny
from tests.lightning_parts import Batches, Plain, Toy, quiet_trainer, weights
from tests.rows import chat, ids_in, numbered_rows, pair_rows, write_chats, write_numbered, write_rows


@pytest.fixture
def registry(tmp_path):
    ids = {"a": range(40), "b": range(100, 150), "c": range(200, 230)}
    return {"datasets": {name: {"path": write_numbered(tmp_path / f"{name}.jsonl", ids[name])} for name in ids}}


def data_of(registry, mixture="a", **settings):
    return MultimodalDataModule(registry=registry, mixture=mixture, **{"max_length": 32, "num_workers": 0} | settings)


def epoch_of(loader):
    return [row_id for batch in loader for row_id in ids_in(batch)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batching", ["pack", "pad", "bucket"])
def test_every_row_arrives_as_often_as_the_mixture_says_in_exactly_len_batches(registry, batching, workers):
    data = data_of(registry, "a*3+b#20+c+c", batching=batching, micro_batch_size=3, num_workers=workers)
    loader, orders = data.train_dataloader(), []
    for _ in range(2):
        batches = list(loader)
        counts = Counter(epoch_of(batches))
        assert len(batches) == len(loader)
        assert all(batch["input_ids"].numel() <= 96 for batch in batches)
        assert [counts[row_id] for row_id in (*range(40), *range(200, 230))] == [3] * 40 + [2] * 30
        assert [count for row_id, count in counts.items() if 100 <= row_id < 200] == [1] * 10
        orders.append(epoch_of(batches))
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_the_order_of_terms_does_not_change_a_shuffled_epoch(registry):
    one, other = (epoch_of(data_of(registry, mixture).train_dataloader()) for mixture in ("a*2+b", "b+a+a"))
    assert one == other


def test_unshuffled_padding_follows_the_files(registry):
    loader = data_of(registry, "c+a", batching="pad", micro_batch_size=4, shuffle=False).train_dataloader()
    assert epoch_of(loader) == epoch_of(loader) == [*range(200, 230), *range(40)]


def test_weights_share_out_an_epoch(registry):
    drawn = epoch_of(data_of(registry, {"a": 0.75, "b": 0.25}, samples_per_epoch=200).train_dataloader())
    assert Counter(row_id < 100 for row_id in drawn) == {True: 150, False: 50}


def test_set_epoch_chooses_the_pass(registry):
    loader = data_of(registry).train_dataloader()
    passes = [epoch_of(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert [epoch_of(loader), epoch_of(loader)] == passes[1:]


def test_two_passes_at_once_do_not_take_each_others_batches(registry):
    loader = data_of(registry, shuffle=False, num_workers=1).train_dataloader()
    whole = epoch_of(loader)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert epoch_of(first) == epoch_of(second) == whole


def test_held_out_rows_are_never_trained_on_whatever_the_seed_or_length(registry):
    held = []
    for settings in ({"seed": 1}, {"seed": 2, "max_length": 64}):
        data = data_of(registry, "a*2+b#50", val_fraction=0.2, **settings)
        held.append(sorted(epoch_of(data.val_dataloader())))
        trained = Counter(epoch_of(data.train_dataloader()))
        assert not set(held[-1]) & set(trained)
        of_a = sum(row < 40 for row in held[-1])
        assert sum(trained.values()) == (40 - of_a) * 2 + (50 - len(held[-1]) + of_a) // 2
    assert held[0] == held[1]
    assert 10 <= len(set(held[0])) == len(held[0]) <= 26


def test_evaluation_sees_each_sample_once_whatever_its_repeats_and_weights(registry):
    data = data_of(registry, val_mixture="b*2+b#10", test_mixture={"b": 9, "c": 1})
    assert sorted(epoch_of(data.val_dataloader())) == list(range(100, 150))
    assert sorted(epoch_of(data.test_dataloader())) == [*range(100, 150), *range(200, 230)]


@pytest.mark.parametrize("batching", ["pack", "pad", "bucket", "stream"])
def test_padding_to_a_multiple_stays_inside_the_budget(registry, batching):
    batches = list(data_of(registry, batching=batching, max_length=30, pad_to_multiple_of=8).train_dataloader())
    assert {batch["input_ids"].shape[-1] for batch in batches} <= {8, 16, 24}
    assert sorted(epoch_of(batches)) == list(range(40))


@pytest.mark.parametrize("batching", ["pack", "pad", "bucket", "stream"])
def test_groups_hold_one_steps_micro_batches(registry, batching):
    loader = data_of(registry, batching=batching, global_batch_size=3, group_micro_batches=True).train_dataloader()
    groups = list(loader)
    assert {(type(group), len(group)) for group in groups} == {(list, 3)}
    assert sorted(epoch_of(groups)) == list(range(40))
    assert batching == "stream" or len(loader) == len(groups)


def test_batch_info_traces_each_sample(registry):
    data = data_of(registry, "a+c")
    for batch_idx, batch in enumerate(data.train_dataloader()):
        info = data.batch_info(batch_idx)
        assert [sample.index + {"a": 0, "c": 200}[sample.dataset] for sample in info.samples] == ids_in(batch)
        assert all(sample.row == sample.index + 1 and sample.file.endswith(".jsonl") for sample in info.samples)
        assert (info.tokens, info.label_tokens) == (batch["input_ids"].numel(), (batch["labels"] != -100).sum())
        assert type(batch) is dict
        assert type(batch["num_items_in_batch"]) is float


@pytest.mark.parametrize("family", ["llama", "idefics3", "qwen2_vl"])
@pytest.mark.parametrize("batching", ["pack", "pad"])
@pytest.mark.parametrize("size", [{"global_batch_size": 3}, {"accumulate_grad_batches": 3}])
def test_an_epoch_of_steps_follows_the_token_mean_of_each_sample_alone(tmp_path, tiny_model, family, batching, size):
    rows = write_chats(tmp_path / "rows.jsonl", 7, image_every=0 if family == "llama" else 2)
    settings = dict(mixture=rows, max_length=200, num_workers=0)
    data = MultimodalDataModule(
        tiny_model(family), batching=batching, global_batch_size=size.get("global_batch_size"), **settings
    )
    module, record = Plain(family, momentum=0), Batches()
    flags = {"accumulate_grad_batches": size.get("accumulate_grad_batches", 1)}
    quiet_trainer(max_epochs=1, callbacks=[record], **flags).fit(module, datamodule=data)

    alone = list(MultimodalDataModule(tiny_model(family), batching="pad", shuffle=False, **settings).train_dataloader())
    reference = Plain(family, momentum=0)
    start, optimizer = weights(reference), reference.configure_optimizers()
    for first in range(0, len(record.seen), 3):
        samples = [alone[sample.index] for _, info in record.seen[first : first + 3] for sample in info.samples]
        total = 0
        for sample in samples:
            inputs = {name: sample[name] for name in sample.keys() - {"labels", "num_items_in_batch", "position_ids"}}
            logits = reference.model(**inputs).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, sample["labels"][0, 1:], reduction="sum")
        (total / sum((sample["labels"] != -100).sum() for sample in samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weights(module) - weights(reference)).norm() < 1e-4 * (weights(reference) - start).norm()


@pytest.mark.parametrize("family", ["llama", "idefics3", "qwen2_vl"])
def test_prompts_generate_in_a_batch_what_they_generate_alone(tmp_path, tiny_model, family):
    rows = write_chats(tmp_path / "rows.jsonl", 3, image_every=0 if family == "llama" else 2)
    with open(rows, "a") as file:
        file.write('{"messages": [{"role": "user", "content": "a question with no answer"}]}\n')
    model = tiny.build(family)[0]

    def answers(**settings):
        data = MultimodalDataModule(tiny_model(family), predict_mixture=rows, max_length=200, num_workers=0, **settings)
        found = {}
        for batch_idx, batch in enumerate(data.predict_dataloader()):
            assert "labels" not in batch
            assert batch["attention_mask"][:, -1].all()
            generated = model.generate(**batch, max_new_tokens=3, min_new_tokens=3, do_sample=False)[:, -3:]
            found |= zip((sample.row for sample in data.batch_info(batch_idx).samples), generated.tolist(), strict=True)
        return found

    alone = answers(batching="pad")
    assert answers(micro_batch_size=4) == alone
    assert list(alone) == [1, 2, 3, 4]


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches(tmp_path, tiny_model, monkeypatch):
    rows = write_chats(tmp_path / "rows.jsonl", 6, image_every=2)
    data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=rows, max_length=200, num_workers=0, shuffle=False)
    expected = list(data.train_dataloader())
    spawning = torch.multiprocessing.get_context("spawn")
    monkeypatch.setattr(torch.multiprocessing, "Process", spawning.Process)
    monkeypatch.setattr(torch.multiprocessing, "Queue", spawning.Queue)
    monkeypatch.setattr(torch.multiprocessing, "Event", spawning.Event)
    data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=rows, max_length=200, num_workers=1, shuffle=False)
    data.setup("fit")
    batches = list(pickle.loads(pickle.dumps(data)).train_dataloader())
    assert [batch.pop("pack_layout") for batch in batches] == [batch.pop("pack_layout") for batch in expected]
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_media_come_in_the_dtype_asked_for(tmp_path, tiny_model):
    rows = write_chats(tmp_path / "rows.jsonl", 2, image_every=1)
    for extra in ({}, {"batching": "pad", "collator": PaddingCollator(tiny_model("idefics3"))}):
        data = MultimodalDataModule(
            tiny_model("idefics3"), mixture=rows, max_length=400, dtype="bfloat16", num_workers=0, **extra
        )
        pixels = next(iter(data.train_dataloader()))["pixel_values"]
        assert pixels.dtype == torch.bfloat16
        assert -1 <= pixels.min() < 0 < pixels.max() <= 1


class Questions(Dataset):
    def __init__(self, count, tokenizer):
        self.count, self.tokenizer = count, tokenizer

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return chat(f"question {number}", "ends with " + self.tokenizer.name_or_path[-5:])


def test_a_dataset_class_gets_our_tokenizer(tiny_model):
    entry = {"class_path": f"{__name__}.Questions", "init_args": {"count": 5}}
    data = MultimodalDataModule(
        tiny_model("llama"), registry={"datasets": {"own": entry}}, mixture="own", max_length=999, num_workers=0
    )
    [batch] = data.train_dataloader()
    assert data.processor.decode(batch["input_ids"][0]).count("ends with llama") == 5


def test_a_collator_that_passes_the_budget_or_changes_labels_is_caught(registry):
    def wide(samples):
        return PaddingCollator(pad_to_multiple_of=64)(samples)

    def unlabelled(samples):
        batch = PaddingCollator()(samples)
        return batch | {"labels": torch.full_like(batch["labels"], -100)}

    with pytest.raises(DataError, match=r"takes 64 token slots, and its budget is 32.*a\.jsonl, row \d+"):
        list(data_of(registry, batching="pad", collator=wide).train_dataloader())
    with pytest.warns(UserWarning, match="collator changes which tokens are labelled"):
        list(data_of(registry, batching="pad", collator=unlabelled).train_dataloader())


def test_a_small_shared_memory_is_named_with_its_remedy(registry, monkeypatch, tmp_path, tiny_model):
    usage = workers.shutil.disk_usage("/")
    monkeypatch.setattr(workers.shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.warns(UserWarning, match="--shm-size"):
        data_of(registry, num_workers=2).train_dataloader()
    pairs = write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 6))
    settings = dict(mixture=pairs, objective="preference", max_length=200, num_workers=2)
    with pytest.warns(UserWarning, match="--shm-size"):
        MultimodalDataModule(tiny_model("qwen2_vl"), **settings).train_dataloader()


def test_rows_that_fail_on_loading_are_estimated_over_ranks_and_do_not_add_up_over_epochs():
    def one_of_eight_ranks(max_bad_fraction):
        rows = numbered_rows(range(2000))
        own = type("Rows", (), {"__len__": lambda _: len(rows), "__getitem__": lambda _, number: rows[number]})
        settings = dict(max_length=256, data_parallel=(0, 8), max_bad_fraction=max_bad_fraction)
        loader = data_of({"datasets": {"a": {"dataset": own()}}}, **settings).train_dataloader()
        rows[::10] = [{"input_ids": [5] * 30}] * 200  # a tenth are no longer what was measured
        return loader

    with pytest.raises(DataError, match="of 2,000 rows"):
        list(one_of_eight_ranks(0.05))  # this rank alone meets only about 1.25%
    loader = one_of_eight_ranks(0.2)
    assert all(epoch_of(loader) for _ in range(8))


def test_one_datamodule_serves_a_fit_a_second_fit_and_a_plain_loop(registry):
    data, module = data_of(registry, val_mixture="c"), Toy()
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(module, datamodule=data)
    trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, datamodule=data)
    loader = data.train_dataloader()
    assert [row_id for step in module.steps.values() for row_id in step] == epoch_of(loader) + epoch_of(loader)
    assert [sorted(seen) for seen in module.validated] == [list(range(200, 230))] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batching": "packed"}, "batching must be one of 'pack', 'pad'"),
        ({"max_length": 0}, "max_length must be an integer of at least 2, not 0"),
        ({"micro_batch_size": True}, "micro_batch_size must be an integer"),
        ({"val_fraction": 0.1, "val_mixture": "b"}, "Both val_fraction and val_mixture"),
        ({"image": {"max_pixel": 5}}, "image takes a mapping with the keys max_pixels"),
        ({"collator": print}, 'needs batching="pad"'),
        ({"dtype": "int8"}, "floating-point"),
        ({"batching": "stream", "weight_by": "tokens"}, "needs the index"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(registry, settings, message):
    with pytest.raises(ConfigError, match=message):
        data_of(registry, **settings)


def test_an_empty_selection_is_an_error_and_not_an_empty_epoch(tmp_path):
    rows = write_rows(tmp_path / "few.jsonl", numbered_rows(range(3)))
    with pytest.raises(DataError, match="no usable row"):
        MultimodalDataModule(mixture=rows + "#10", max_length=32).train_dataloader()
