"""The shipped configs and the Trainer's commands, with tiny models in place of the real ones."""

import csv
import inspect
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForImageTextToText

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.cli.main import main
from tests.processes import free_port, on_ranks
from tests.rows import pair, write_chats, write_rows

ROOT = Path(__file__).parents[2]
SMALL = [
    "--data.mixture=pictures#8+chats#10",
    "--data.val_fraction=0.02",
    "--data.num_workers=0",
    "--trainer.accelerator=cpu",
]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "configs", folder / "configs")
    runpy.run_path(str(ROOT / "examples" / "draw_shapes.py"))["main"](folder / "runs" / "shapes")
    return folder


def logged(folder, name):
    lines = csv.DictReader(max(folder.rglob("metrics.csv")).read_text().splitlines())
    return [float(line[name]) for line in lines if line[name]]


def test_the_quickstart_trains_logs_and_exports(checkout, tiny_model, monkeypatch, capsys):
    monkeypatch.chdir(checkout)
    config = yaml.safe_load(Path("configs/quickstart.yaml").read_text())
    config["model"] |= {"model_name_or_path": tiny_model("idefics3"), "learning_rate": 0.01}
    config["data"]["processor_kwargs"] |= {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    config["data"]["processor_kwargs"]["image_seq_len"] = 4
    config["data"]["max_length"] -= 3 * (16 - 4)  # for the three pictures of a pack
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    assert main(["validate", "--config", "tiny.yaml", "--trainer.default_root_dir=untrained"]) == 0
    assert main(["fit", "--config", "tiny.yaml", "--trainer.max_steps=10", "--trainer.val_check_interval=10"]) == 0
    [first], [last] = (logged(Path(folder), "val_loss") for folder in ("untrained", "runs/quickstart"))
    assert last < first
    saved = logged(Path("runs/quickstart"), "data/shared_tokens_fraction")[-1]
    assert saved > 0.2
    line = rf"Step 10: validation loss {last:.4f}, exact match .*, packing .*, {saved:.0%} of them saved by sharing"
    assert re.search(rf"Step 0: validation loss {first:.4f}, exact match 0.000\n(?s:.*){line}", capsys.readouterr().out)
    assert max(logged(Path("runs/quickstart"), "data/packing_efficiency")) > 0.95
    assert AutoModelForImageTextToText.from_pretrained("runs/quickstart/model").config.model_type == "idefics3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "exported"),
    [
        ("ddp", "idefics3", "model.safetensors"),
        ("fsdp", "idefics3", "model.safetensors"),
        ("qwen2_5_vl_lora", "qwen2_5_vl", "adapter_model.safetensors"),
    ],
)
def test_the_many_gpu_configs_train_on_two_ranks(checkout, tiny_model, monkeypatch, name, family, exported):
    monkeypatch.chdir(checkout)
    arguments = ["fit", f"--config=configs/{name}.yaml", f"--model.model_name_or_path={tiny_model(family)}", *SMALL]
    arguments += ["--trainer.devices=2", "--data.image={max_pixels: 4096}", "--data.max_length=512"]
    if name == "fsdp":
        arguments.append("--trainer.strategy.init_args.data_parallel_size=2")
    assert on_ranks(main, arguments) == [0, 0]
    folder = Path(yaml.safe_load(Path(f"configs/{name}.yaml").read_text())["model"]["export_dir"])
    assert (folder / exported).exists()
    assert sum(logged(folder.parent, "data/samples_per_step")) == 15 + 7


@pytest.fixture
def config(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(tmp_path / "rows.jsonl", 6)
    return {
        "model": {"model_name_or_path": tiny_model("llama"), "generate_kwargs": {"max_new_tokens": 2}},
        "data": {"mixture": "rows.jsonl", "max_length": 64, "num_workers": 0},
        "trainer": {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1},
    }


def run(command, config, *arguments, **data):
    Path("config.yaml").write_text(yaml.safe_dump(config | {"data": config["data"] | data}))
    return main([command, "--config", "config.yaml", *arguments])


def test_fit_resume_validate_test_and_predict_from_one_file(config):
    config["data"] |= dict.fromkeys(("val_mixture", "test_mixture", "predict_mixture"), "rows.jsonl") | {
        "batching": "pad"
    }
    assert run("fit", config, "--trainer.max_steps=2") == 0
    assert run("fit", config, f"--ckpt_path={next(Path().rglob('*.ckpt'))}") == 0
    assert len(logged(Path(), "train_loss")) == 4
    for command in ("validate", "test", "predict"):
        assert run(command, config, f"--ckpt_path={max(Path().rglob('*.ckpt'))}") == 0
    assert logged(Path("lightning_logs/version_2"), "val_loss") == logged(Path("lightning_logs/version_3"), "test_loss")
    answers = [json.loads(line) for line in next(Path().rglob("predictions.jsonl")).read_text().splitlines()]
    assert [(answer["dataset"], answer["row"]) for answer in answers] == [("rows.jsonl", row) for row in range(1, 7)]


MONITOR = "--trainer.callbacks+=LearningRateMonitor"


def rates(version):
    return logged(Path(f"lightning_logs/version_{version}"), "lr-AdamW/pg1")


def test_a_resumed_run_follows_its_own_settings_and_its_new_length(config):
    config["model"] |= {"warmup_fraction": 0.0, "learning_rate": 1e-3}
    config["data"] |= {"batching": "pad", "on_changed_data": "restart"}
    assert run("fit", config, MONITOR) == 0  # six steps
    resume = f"--ckpt_path={next(Path().rglob('*.ckpt'))}", "--trainer.max_epochs=3", MONITOR
    changed = "--model.learning_rate=0.01", "--model.weight_decay=0.5", "--model.export_dir=second"
    with pytest.warns(UserWarning, match="afresh"):
        assert run("fit", config, *resume, *changed, micro_batch_size=3) == 0  # two epochs of two steps
    assert rates(1) == pytest.approx([0.01 * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(6, 10)])
    assert Path("second/model.safetensors").exists()
    [optimizer] = torch.load(max(Path().rglob("*.ckpt")))["optimizer_states"]
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.0, 0.5]


def test_metrics_are_named_or_given_as_classes_in_the_config(config):
    config["data"] |= {"val_mixture": "rows.jsonl"}
    config["model"] |= {"metrics": ["cer", {"class_path": "torchmetrics.text.CharErrorRate"}, "CHRFScore"]}
    assert run("validate", config, "--model.generate_kwargs={max_new_tokens: 2}") == 0
    assert logged(Path(), "val_cer") == pytest.approx(logged(Path(), "val_char_error_rate"))
    assert len(logged(Path(), "val_chrf_score/rows.jsonl")) == 1


def test_several_answers_to_a_row_all_go_to_that_row(config):
    config["data"] |= {"predict_mixture": "rows.jsonl"}
    beams = "--model.generate_kwargs={max_new_tokens: 2, num_beams: 2, num_return_sequences: 2}"
    for batching in ("pad", "pack"):
        assert run("predict", config, beams, batching=batching) == 0
    alone, together = (path.read_text().splitlines() for path in sorted(Path().rglob("predictions.jsonl")))
    assert [json.loads(line)["row"] for line in together] == sorted([*range(1, 7)] * 2)
    assert together == alone


OWN_DATASET = {"class_path": "tests.loading.test_planned_loader.Questions", "init_args": {"count": 2}}


@pytest.mark.parametrize(
    ("data", "samples"),
    [
        ({"mixture": {"a": 0.5, "b": 0.5}, "registry": ["sets/one.yaml", "sets/two.yaml"], "samples_per_epoch": 4}, 4),
        ({"mixture": ["a*2", "a#50"], "registry": "sets/one.yaml", "dtype": "bfloat16", "video": {"fps": 1}}, 15),
        ({"mixture": "own", "registry": {"datasets": {"own": OWN_DATASET}}}, 2),
        ({"mixture": "rows.json"}, 1),
        ({"batching": "bucket", "collator": {"class_path": "mm_datamodule.PaddingCollator"}, "cache_dir": "here"}, 6),
    ],
)
def test_arguments_keep_their_meaning_in_yaml(config, data, samples):
    Path("sets").mkdir()
    Path("sets/one.yaml").write_text("datasets: {a: {path: ../rows.jsonl}}")
    Path("sets/two.yaml").write_text("datasets: {b: {path: ../rows.jsonl}}")
    Path("rows.json").write_text('[{"instruction": "a question", "output": "an answer"}]')
    assert run("fit", config, **data) == 0
    assert sum(logged(Path(), "data/samples_per_step")) == samples


def test_a_mistake_is_one_message_and_a_failure(config, capsys):
    assert run("fit", config, mixture="chart", registry={"datasets": {"charts": {"path": "rows.jsonl"}}}) == 1
    assert "'charts'" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "flag",
    [
        "--trainer.accelerator=CPU",
        "--trainer.max_steps=-5",
        "--ckpt_path=gone.ckpt",
        "--ckpt_path=rows.jsonl",
        "--model.export_dir=rows.jsonl",
    ],
)
def test_a_wrong_flag_of_the_trainers_is_a_message_too(config, capsys, flag):
    assert run("fit", config, flag) == 1
    assert flag.partition("=")[2] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_ranks_that_lightning_launches_all_end_on_a_data_error(config):
    with open("rows.jsonl", "a") as file:
        file.write("broken\n")
    Path("config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "mm_datamodule", "fit", "--config=config.yaml", "--trainer.devices=2"]
    environment = os.environ | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert result.returncode != 0
    assert "rows.jsonl, row 7" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_class_path_trains_on_pairs_and_every_command_reads_its_file(config):
    write_rows(Path("pairs.jsonl"), [pair("what is it", "a cat " * n, "no") for n in range(1, 5)])
    given = config["model"] | {"loss": "ipo", "learning_rates": {"lm_head": 1e-3}, "model_kwargs": {"token": "hf_s3cr"}}
    config["model"] = {"class_path": "mm_datamodule.PreferenceTuner", "init_args": given}
    config["data"] |= {"mixture": "pairs.jsonl", "val_mixture": "pairs.jsonl", "objective": "preference"}
    assert run("fit", config, "--model.beta=0.25", "--model.init_args.learning_rate=0") == 0
    assert logged(Path(), "train_loss")[0] == pytest.approx((1 / (2 * 0.25)) ** 2, rel=1e-4)
    checkpoint, saved = next(Path().rglob("*.ckpt")), next(Path("lightning_logs").rglob("config.yaml"))
    assert not [path for path in Path("lightning_logs").rglob("*.*") if b"hf_s3cr" in path.read_bytes()]
    assert main(["validate", f"--config={saved}", f"--ckpt_path={checkpoint}"]) == 0
    before, after = (logged(Path(f"lightning_logs/version_{n}"), "val_reward_margin") for n in (0, 1))
    assert after == pytest.approx(before) != [0]
    assert PreferenceTuner.load_from_checkpoint(checkpoint, weights_only=True).hparams["beta"] == 0.25
    for command in ("inspect", "index", "verify"):
        assert run(command, config, "--model.beta=0.25") == 0


class Cautious(FineTuner):
    def __init__(self, model_name_or_path: str, caution: float = 1.0):
        super().__init__(model_name_or_path, learning_rate=1e-3 / caution, warmup_fraction=0)


def test_a_subclass_with_arguments_of_its_own_needs_no_script(config):
    given = {"model_name_or_path": config["model"]["model_name_or_path"], "caution": 4}
    config["model"] = {"class_path": f"{__name__}.Cautious", "init_args": given}
    assert run("fit", config, MONITOR) == 0 == run("inspect", config)
    assert rates(0)[0] == pytest.approx(2.5e-4)


def test_a_class_paths_mistakes_are_one_line(config, capsys):
    config["model"] = {"class_path": "mm_datamodule.PreferenceTuner", "init_args": config["model"]}
    for flag, cause in {
        "beta=0": "beta must be",
        "simpo_gamma=1": 'no effect under loss="dpo"',
    }.items():
        assert run("fit", config, f"--model.{flag}") == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_an_argument_of_preference_tuners_without_its_class_gets_the_remedy(config, capsys):
    own = set(inspect.signature(PreferenceTuner).parameters) - {*inspect.signature(FineTuner).parameters, "kwargs"}
    for name in own:
        assert run("fit", config | {"model": config["model"] | {name: 1}}) == 1
        assert run("inspect", config, f"--model.{name}=1") == 1
        assert capsys.readouterr().err.count("class_path: mm_datamodule.PreferenceTuner") == 2


def test_a_flag_can_give_the_class_to_a_file_that_names_none(config, capsys):
    assert run("fit", config, "--model=PreferenceTuner") == 1
    assert 'objective="preference"' in capsys.readouterr().err.splitlines()[-1]


def test_a_redirected_run_prints_a_plain_line_at_each_log_and_ends_after_one_epoch(config, capsys):
    del config["trainer"]["max_epochs"]
    assert run("fit", config, "--trainer.log_every_n_steps=2", batching="pad") == 0
    form = (
        r"Step (\d)/6: loss (.*), learning rate (.*), gradient norm (.*), .* tokens/s, peak memory (.*) GB, 0:.* left"
    )
    out = capsys.readouterr().out
    steps, *printed = zip(*re.findall(rf"^{form}$", out, re.M), strict=True)
    assert steps == ("2", "4", "6")
    for name, figures in zip(("train_loss", "learning_rate", "grad_norm", "peak_memory_gb"), printed, strict=True):
        assert list(map(float, figures)) == pytest.approx(logged(Path(), name), rel=0.01, abs=0.05 * ("gb" in name))
    assert logged(Path(), "hours_left")[-1] == 0 < logged(Path(), "hours_left")[0]
    assert "\r" not in out


def test_the_bar_on_a_terminal_counts_the_runs_steps(config, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    del config["trainer"]["max_epochs"]
    assert run("fit", config, "--trainer.max_steps=7", batching="pad", global_batch_size=2) == 0
    out = capsys.readouterr().out
    assert re.search(r"Step: 100%.* 7/7 ", out)
    assert "Epoch" not in out


def test_help_is_short_and_lists_all_our_arguments_first(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    lines = capsys.readouterr().out.splitlines()
    ours = [f"--model.{name}" for name in inspect.signature(FineTuner).parameters]
    ours += [f"--data.{name}" for name in inspect.signature(MultimodalDataModule).parameters]
    assert [line.split()[0] for line in lines if line.startswith("  -")][: len(ours)] == ours
    assert len(lines) < len(ours) + 40
    words = " ".join(" ".join(lines).split())
    assert "exact_match, anls, wer, cer, rouge_l, iou, or torchmetrics classes" in words
    assert "(one of token, sample, sqrt; default: token)" in words


def test_an_optimizer_and_a_scheduler_come_from_the_config_and_resume(config, capsys):
    config["model"]["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}}
    config["model"]["lr_scheduler"] = {
        "class_path": "torch.optim.lr_scheduler.ExponentialLR",
        "init_args": {"gamma": 0.5},
    }
    assert run("fit", config, "--trainer.max_steps=2", batching="pad") == 0
    assert run("fit", config, "--trainer.max_steps=4", "--ckpt_path=last", "--weights_only=true", batching="pad") == 0
    assert logged(Path(), "learning_rate") == pytest.approx([0.025, 0.0125])
    assert run("inspect", config) == 0
    assert run("fit", config | {"optimizer": "SGD"}) == 1
    assert "Move it under `model`" in capsys.readouterr().err


def test_a_signed_url_is_not_saved_with_the_settings(config):
    signed = (
        "https://user:pa55word@example.invalid/rows.jsonl?Signature=s1gned"  # never opened, since no mixture names it
    )
    assert run("fit", config, "--trainer.max_steps=1", registry={"datasets": {"unused": {"path": signed}}}) == 0
    saved = next(Path("lightning_logs").rglob("config.yaml")).read_text()
    assert "example.invalid/rows.jsonl" in saved
    assert not re.search("pa55word|s1gned", saved)
