"""What someone sees who runs the commands for the first time, and makes the usual mistakes."""

import json
import logging
import re
import sys
import warnings
from pathlib import Path

import pytest

from mm_datamodule import FineTuner
from tests.rows import write_image, write_numbered, write_rows


@pytest.fixture
def fit(command, tiny_model):
    line = (
        f"fit -c run.yaml --model.model_name_or_path {tiny_model('llama')} --trainer.accelerator cpu "
        "--trainer.enable_progress_bar false --trainer.log_every_n_steps 1 "
        "--trainer.callbacks+ ModelCheckpoint --trainer.callbacks.save_last true"
    )
    return lambda more: command(f"{line} {more}")


def test_a_run_without_validation_data_or_a_seed_warns_of_neither(fit, recwarn, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    assert fit("--trainer.max_steps 1").status == 0
    assert [str(one.message) for one in recwarn if re.search("val_dataloader|seed|tensorb", str(one.message))] == []


def test_a_resume_has_no_advertisement_and_no_warning_about_its_new_folder(fit, recwarn, caplog):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            assert fit("--trainer.max_steps 1").status == 0
            assert fit("--trainer.max_steps 2 --ckpt_path last").status == 0
    finally:
        logger.removeHandler(caplog.handler)
    assert "Restoring states" in caplog.text
    assert "Tip" not in caplog.text
    assert [str(one.message) for one in recwarn if "dirpath" in str(one.message)] == []


def test_inspect_gives_a_datasets_notices_once_if_some_of_its_rows_are_held_out(command):
    write_rows(Path("rows.jsonl"), [{"input_ids": [1, 2, number], "checked_by": "Sam"} for number in range(3, 40)])
    out = command("inspect -c run.yaml --data.val_fraction 0.3").out
    assert "Validation" in out
    assert out.count("'checked_by' is not read") == 1


def test_the_command_that_score_suggests_works_without_a_config_and_shows_no_token(command, tiny_model):
    settings = f"--model.model_name_or_path {tiny_model('llama')} --data.mixture rows.jsonl#4 --data.max_length 32"
    settings += " --data.num_workers 0 --trainer.accelerator=cpu --model.model_kwargs '{token: hf_secret}'"
    out = command(f"score --output scores.jsonl {settings}").out
    worst = json.loads(Path("scores.jsonl").read_text().splitlines()[0])
    assert "hf_secret" not in out
    assert "--trainer" not in out
    assert f"id {worst['id']}" in command(re.search("mm-datamodule (show .*)", out)[1]).out


def test_a_misspelt_option_is_not_buried_under_all_the_others(fit, capsys):
    with pytest.raises(SystemExit):
        fit("--data.max_lenght 8")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 3
    assert "max_lenght" in lines[-1]


@pytest.mark.filterwarnings("always:Loading")
def test_our_warnings_come_without_a_line_of_code(fit, monkeypatch):
    printed, usual = [], warnings.formatwarning

    def show(message, category, filename, lineno, *_):
        printed.append(warnings.formatwarning(message, category, filename, lineno))

    assert fit("--trainer.max_steps 1").status == 0
    assert fit("--trainer.max_steps 1 --model.learning_rate 0.5").status == 0
    monkeypatch.setattr(warnings, "showwarning", show)
    assert fit("--trainer.max_steps 1 --ckpt_path last").status == 0
    [ours] = [text for text in printed if "other settings" in text]
    assert re.fullmatch(r"warning: Loading .*\n", ours)
    assert warnings.formatwarning is usual


def test_a_missing_extra_is_named_before_any_weights_are_loaded(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, err = command("fit -c run.yaml --model.model_name_or_path ./gone --model.lora '{r: 8}'")
    assert status == 1
    assert "mm-datamodule[lora]" in err


@pytest.mark.parametrize("name", ["inspect --no-sharing-estimate", "show"])
@pytest.mark.parametrize(
    ("row", "option", "value"),
    [
        ({"ask": "What is 1?", "reply": "It is 1."}, "columns", "{source: ask, target: reply}"),
        ({"image": "1.jpg", "question": "What is it?", "answer": "It is 1."}, "media_dir", "pictures"),
    ],
)
def test_an_error_that_advises_a_datasets_option_shows_where_it_goes(command, tiny_model, name, row, option, value):
    write_rows(Path("own.jsonl"), [row])
    Path("pictures").mkdir()
    write_image(Path("pictures/1.jpg"), 32, 32)
    line = f"{name} --data.model_name_or_path {tiny_model('idefics3')} --data.max_length 512"
    _, out, err = command(f"{line} --data.mixture own.jsonl")
    [shown] = re.findall(rf"`{option}` goes in .* as in (\{{datasets: .*\}}),", out + err)
    registry = shown.replace("FILE", "own.jsonl").replace("...", value)
    assert command(f"{line} --data.registry '{registry}' --data.mixture mine").status == 0


def test_last_does_not_start_afresh_when_asked_to_continue_on_other_data(fit):
    changed = "--trainer.max_steps 2 --data.mixture rows.jsonl#50 --data.on_changed_data continue"
    assert fit("--trainer.max_steps 1").status == 0
    status, _, err = fit(f"{changed} --ckpt_path last")
    assert status == 1
    with pytest.warns(UserWarning, match="goes on from step 1"):
        assert fit(f"{changed} {re.search(r'--ckpt_path [^ ]+[.]ckpt', err)[0]}").status == 0


@pytest.mark.filterwarnings("ignore:The data has changed")
def test_a_resume_corrects_the_summary_if_its_epoch_has_another_length(fit, monkeypatch):
    said, lengths = [], []
    monkeypatch.setattr("mm_datamodule.datamodule.rank_zero_info", said.append)
    monkeypatch.setattr(FineTuner, "on_train_start", lambda self: lengths.append(self.trainer.num_training_batches))
    write_numbered(Path("more.jsonl"), range(100, 120))
    resumed = "--trainer.callbacks.dirpath saved --ckpt_path last"
    assert fit(f"{resumed} --trainer.max_steps 3").status == 0
    assert fit(f"{resumed} --trainer.max_steps 4").status == 0
    assert not [line for line in said if "summary above" in line]
    for steps in (5, 6):  # the change itself, and an exact resume after it
        said.clear()
        changed = "--data.mixture more.jsonl --data.on_changed_data continue"
        assert fit(f"{resumed} {changed} --trainer.max_steps {steps}").status == 0
        assert said[-1].endswith(f"epoch 0, which has {lengths[-1]} steps.")


def test_a_mixture_that_the_data_file_overrides_is_not_passed_over_in_silence(command, tiny_model):
    with pytest.warns(UserWarning, match="--data.mixture has no effect"):
        assert command(f"show {tiny_model('llama')} rows.jsonl --data.mixture=other.jsonl").status == 0


def test_data_whose_rows_are_all_bad_is_not_blamed_on_filters_alone(command):
    write_rows(Path("rows.jsonl"), [{"input_ids": []}])
    assert "no usable row. Check its bad rows" in command("inspect -c run.yaml").out
