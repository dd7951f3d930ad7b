"""Tokenised rows of a dataset: their masks are applied, and their per-token fields go with the tokens."""

import pytest
import torch
from transformers import AutoTokenizer

from mm_datamodule import MultimodalDataModule, PackingCollator, PackingDataLoader, PaddingCollator
from mm_datamodule.errors import UserError
from tests.encoding.oracle import data_of, first_batch
from tests.rows import write_rows

IDS = [4, 5, 6, 7]


@pytest.mark.parametrize("name", ["loss_mask", "response_mask", "label_mask", "assistant_tokens_mask", "loss_scale"])
def test_a_mask_chooses_the_labels_unless_it_is_ignored(tmp_path, name):
    rows = [{"input_ids": IDS, name: [0, 0, 1, 1]}, {"input_ids": IDS, "labels": [4, 5, -100, 7], name: [1, 1, 1, 0]}]
    batch = first_batch(data_of(tmp_path, None, rows))
    assert batch["labels"].tolist() == [[-100, -100, 6, 7, -100, 5, -100, -100]]
    assert batch[name].tolist() == [[0, 0, 1, 1, 1, 1, 1, 0]]
    assert first_batch(data_of(tmp_path, None, rows[:1], ignore=[name]))["labels"].tolist() == [[-100, 5, 6, 7]]


@pytest.mark.parametrize(
    ("name", "values", "ours"), [("mask", [0, 0, 1, 1], "loss_mask"), ("label_ids", [-100, -100, 6, 7], "labels")]
)
def test_labels_or_a_mask_under_another_name_stop_setup_with_remedies_that_work(tmp_path, name, values, ours):
    rows = [{"input_ids": IDS, name: values}]
    assert first_batch(data_of(tmp_path, None, rows, columns={ours: name}))["labels"].tolist() == [[-100, -100, 6, 7]]
    every_token = {"input_ids": "input_ids", "labels": "input_ids"}
    assert first_batch(data_of(tmp_path, None, rows, columns=every_token))["labels"].tolist() == [[-100, 5, 6, 7]]
    with pytest.raises(UserError, match=f"`columns: {{{ours}: {name}}}`.*labels: input_ids"):
        data_of(tmp_path, None, rows).setup("fit")


@pytest.mark.parametrize("name", ["loss_mask", "response_mask", "assistant_tokens_mask", "loss_scale", "loss_weight"])
def test_the_standalone_parts_apply_a_mask_too(name):
    rows = [{"input_ids": IDS, name: [0, 0, 1, 1]}, {"input_ids": IDS, name: [0, 1, 1, 0]}]
    padded = {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}
    for batch in (
        PackingCollator()(rows),
        PackingCollator(token_fields=[name])(rows),
        PaddingCollator()(rows),
        *PackingDataLoader(rows, 8),
        *PackingDataLoader([padded], 8),
    ):
        assert batch["labels"].flatten().tolist() == [-100, -100, 6, 7, -100, 5, 6, -100]
        assert batch[name].flatten().tolist() == [0, 0, 1, 1, 0, 1, 1, 0]


def test_a_weight_for_each_sample_of_a_square_batch_is_no_mask():
    batch = {"input_ids": torch.tensor([IDS] * 4), "loss_weight": torch.tensor([1, 0, 0, 1])}
    [pack] = PackingDataLoader([batch], 16, sample_fields=["loss_weight"])
    assert pack["labels"].tolist() == [[-100, 5, 6, 7] * 4]


def test_a_users_collator_gets_the_labels_that_a_mask_leaves(tmp_path):
    settings = {"collator": torch.utils.data.default_collate, "batching": "pad"}
    batch = first_batch(data_of(tmp_path, None, [{"input_ids": IDS, "loss_mask": [0, 0, 1, 1]}], 4, settings))
    assert batch["labels"].tolist() == [[-100, -100, 6, 7]]


@pytest.mark.parametrize("name", ["loss_mask", "loss_weight", "token_weights"])
def test_weights_for_each_token_are_applied(tmp_path, name):
    data = data_of(tmp_path, None, [{"input_ids": [*IDS, 8], name: [1, 0.5, 0, 1, 2], "sample_weight": 3}])
    first_batch(data)
    assert data.batch_info(0).has_weights
    assert data.batch_info(0).samples[0].label_weights == ((1, 1.5), (1, 3), (1, 6))


def rows_with_fields():
    """The box is as long as the first row, by chance. The second row is padded, and the third is divided."""
    rows = [{"input_ids": list(range(10 * n, 10 * n + length))} for n, length in ((1, 4), (2, 5), (3, 9))]
    rows[1]["attention_mask"] = [0, 0, 1, 1, 1]
    return [row | {"log_probs": [-token / 2 for token in row["input_ids"]], "box": [1, 2, 3, 4]} for row in rows]


@pytest.mark.parametrize("batching", ["pack", "pad", "stream"])
def test_per_token_fields_are_cut_and_packed_with_the_tokens(tmp_path, batching):
    data = data_of(tmp_path, None, rows_with_fields(), 7, {"batching": batching, "micro_batch_size": 4})
    batch = first_batch(data)
    assert int((batch["input_ids"] > 0).sum()) == 4 + 3 + 7 + 3
    assert batch["log_probs"].equal(-batch["input_ids"] / 2)
    assert batch["box"] == [[1, 2, 3, 4]] * 4


def test_only_the_lists_that_do_not_go_with_the_tokens_are_unread(tmp_path, caplog):
    data_of(tmp_path, None, [row | {"image": {"path": "a.jpg"}} for row in rows_with_fields()]).setup("fit")
    assert [name for name in ("box", "image", "log_probs", "attention_mask") if f"'{name}'" in caplog.text] == [
        "box",
        "image",
    ]


def test_an_iterable_datasets_first_row_tells_its_per_token_fields():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({name: torch.tensor(value) for name, value in row.items()} for row in rows_with_fields()[::-1])

    settings = dict(max_length=7, micro_batch_size=3, batching="stream", num_workers=0)
    batch = first_batch(
        MultimodalDataModule(mixture="a", registry={"datasets": {"a": {"dataset": Rows()}}}, **settings)
    )
    assert batch["log_probs"].equal(-batch["input_ids"] / 2)
    assert len(batch["box"]) == 4


@pytest.mark.parametrize("name", ["log_probs", "response_mask"])
def test_a_per_token_field_of_another_length_is_a_bad_row(tmp_path, name):
    rows = [*rows_with_fields(), {"input_ids": IDS, name: [1, 1]}]
    with pytest.raises(UserError, match=rf"row 4: {name} has shape \[2\].*`ignore: \[{name}\]`"):
        data_of(tmp_path, None, rows).setup("fit")


@pytest.mark.parametrize("collator", [None, PackingCollator()], ids=["ours", "own"])
def test_ignored_weights_and_masks_reach_the_batch_and_are_not_applied(tmp_path, collator):
    own = {"loss_mask": [0, 0, 1, 1], "response_mask": [0, 1, 0, 1], "log_probs": [-1.0, -2.0, -3.0, -4.0]}
    rows = [{"input_ids": IDS, "loss_weight": weight, **own} for weight in (0, -0.5, 2)]
    settings = {"micro_batch_size": 3, "collator": collator, "batching": "pad" if collator else "pack"}
    ignore = ["loss_weight", *own, "note", "labels"]
    data = data_of(
        tmp_path, None, [row | {"note": "a", "labels": [-100] * 4} for row in rows], 4, settings, ignore=ignore
    )
    batch = first_batch(data)
    assert batch["labels"].tolist() == [[-100, 5, 6, 7] * 3]
    assert batch["loss_mask"].tolist() == [own["loss_mask"] * 3]
    assert (batch["response_mask"], batch["log_probs"]) == ([own["response_mask"]] * 3, [own["log_probs"]] * 3)
    assert sorted(batch["loss_weight"]) == [-0.5, 0, 2]
    assert "note" not in batch
    assert (batch["num_items_in_batch"], data.batch_info(0).has_weights) == (9, False)


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_rows_weight_stops_a_loss_of_ones_own_unless_it_is_ignored(tmp_path, batching):
    def train(**options):
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        rows = [{"input_ids": IDS, "loss_weight": 3}] * 2
        for batch in data_of(tmp_path, None, rows, 4, {"batching": batching}, **options).train_dataloader():
            (weight * batch["loss_weight"][0]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weight.item()

    assert train(ignore=["loss_weight"]) == -6
    with pytest.raises(UserError, match="batch_loss"):
        train()


def test_a_bare_tokenizer_that_names_an_image_token_takes_tokenised_rows(tmp_path, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("llama"), extra_special_tokens={"image_token": "<picture>"})
    mixture = write_rows(tmp_path / "rows.jsonl", [{"input_ids": IDS}])
    data = MultimodalDataModule(tiny_model("llama"), processor=tokenizer, mixture=mixture, max_length=8, num_workers=0)
    assert first_batch(data)["input_ids"].tolist() == [IDS]
