import re

import pytest
from torch.utils.data import IterableDataset
from transformers import AutoProcessor

from mm_datamodule import MultimodalDataModule, show_sample
from mm_datamodule.errors import UserError
from tests.media_files import write_audio, write_image, write_video
from tests.rows import chat, write_rows


def test_a_sample_is_the_models_own_text_with_the_answer_marked(tmp_path, tiny_model):
    row = chat("the cat", "sits on the dog")
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", "a"), row])
    shown = repr(show_sample(MultimodalDataModule(tiny_model("llama"), mixture=path, max_length=200), 2))
    stock = AutoProcessor.from_pretrained(tiny_model("llama")).apply_chat_template(row["messages"], tokenize=False)
    assert stock in re.sub("[⟦⟧]", "", shown)
    assert re.findall("⟦(.*?)⟧", shown)[0] == "sits on the dog<|eot_id|>"


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen2_vl", "image"), ("gemma3", "image"), ("smolvlm", "video"), ("qwen2_audio", "audio")]
)
def test_media_runs_are_folded_and_counted(tmp_path, tiny_model, family, kind):
    write, name = {"image": (write_image, "a.png"), "video": (write_video, "a.mp4"), "audio": (write_audio, "a.wav")}[
        kind
    ]
    write(tmp_path / name)
    path = write_rows(
        tmp_path / "rows.jsonl", [{"messages": chat(f"<{kind}>a", "cat")["messages"], f"{kind}s": [name]}]
    )
    data = MultimodalDataModule(tiny_model(family), mixture=path, max_length=1000, num_workers=0)
    token = data.processor.tokenizer.convert_tokens_to_ids(
        {"qwen2_vl": "<|image_pad|>", "gemma3": "<image_soft_token>", "smolvlm": "<image>", "qwen2_audio": "<|AUDIO|>"}[
            family
        ]
    )
    placeholders = int((next(iter(data.train_dataloader()))["input_ids"] == token).sum())
    assert sum(map(int, re.findall(rf"<{kind} ×(\d+)>", repr(show_sample(data))))) == placeholders > 0


def test_users_text_can_neither_act_nor_pass_for_a_label(tmp_path, tiny_model):
    path = write_rows(tmp_path / "rows.jsonl", [chat("[red]\x1b[2J<b>⟦x⟧ :cat:", "dog")])
    shown = show_sample(MultimodalDataModule(tiny_model("llama"), mixture=path, max_length=200))
    assert r"[red]\x1b[2J<b>\u27e6x\u27e7 :cat:" in repr(shown)
    assert "<b>" not in shown._repr_html_()


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "one.jsonl").write_text('{"input_ids": [1, 2]}\n\n{"input_ids": [3, 4, 5, 6, 7, 8]}\nbroken\n')
    (tmp_path / "two.jsonl").write_text('{"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}\n')
    datasets = {"both": {"path": str(tmp_path / "*.jsonl")}, "last": {"path": str(tmp_path / "two.jsonl")}}
    return lambda **more: MultimodalDataModule(
        **dict(mixture="both+last", registry={"datasets": datasets}, max_length=4) | more
    )


def test_a_row_is_found_by_its_file_and_line(parts):
    assert "7 8⟦ 9⟧" in repr(show_sample(parts(), 1, dataset="both", file="two.jsonl"))
    cut = show_sample(parts(overlong="truncate"), 3, dataset="both", file="one.jsonl")
    assert "Cut from 6 tokens.\n3⟦ 4 5 6⟧" in repr(cut)
    assert "leaves it out" in repr(show_sample(parts(overlong="drop"), 3, dataset="both", file="one.jsonl"))
    assert show_sample(parts(mixture="both", val_mixture="last"), dataset="last").tokens == 3


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (dict(row=1), "which dataset.*'both', 'last'"),
        (dict(dataset="none"), "No mixture has"),
        (dict(row=1, dataset="both"), "which file"),
        (dict(dataset="both", file="ne.jsonl"), "None of them"),
        (dict(row=2, dataset="both", file="one.jsonl"), "no row 2"),
        (dict(row=4, dataset="both", file="one.jsonl"), "one.jsonl, row 4: .*JSON"),
        (dict(row=0), "at least 1"),
    ],
)
def test_a_row_that_cannot_be_shown_says_why(parts, asked, message):
    with pytest.raises(UserError, match=message):
        show_sample(parts(), **asked)


class Counting(IterableDataset):
    def __iter__(self):
        return ({"input_ids": [number, 9]} for number in range(1, 5))


def test_a_row_of_an_iterable_dataset():
    registry = {"datasets": {"own": Counting()}}
    data = MultimodalDataModule(mixture="own", registry=registry, max_length=8, batching="stream")
    assert "3⟦ 9⟧" in repr(show_sample(data, 3))
    with pytest.raises(UserError, match="ends before row 5"):
        show_sample(data, 5)


def test_a_negative_id_is_shown_as_its_number(tiny_model):
    rows = [{"input_ids": [5, -200, 7], "labels": [-100, -100, 7]}]
    data = MultimodalDataModule(tiny_model("llama"), mixture="own", registry={"own": {"dataset": rows}}, max_length=8)
    assert "5 -200" in repr(show_sample(data))
