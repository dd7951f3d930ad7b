"""The configs and examples of 0.2.0's manual, as they were."""

import runpy
import shutil
from pathlib import Path

import pytest

from mm_datamodule.cli.main import main
from tests.lightning_parts import weights
from tests.rows import pair_rows, write_rows
from tests.test_recipes import FAMILIES, SMALL

FOLDER = Path(__file__).with_name("0.2.0-manual")
CONFIGS = sorted(path.stem for path in (FOLDER / "configs").glob("*.yaml") if path.stem != "datasets")


def example(name):
    return runpy.run_path(str(FOLDER / "examples" / f"{name}.py"))["main"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(FOLDER / "configs", folder / "configs")
    example("draw_shapes")(folder / "runs" / "shapes")
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_each_config_is_still_accepted_and_its_data_can_be_trained_on(name, project, tiny_model, monkeypatch, capsys):
    monkeypatch.chdir(project)
    family = FAMILIES.get(name) or ("qwen2_5_vl" if name.startswith("qwen") else "idefics3")
    model = f"--model.model_name_or_path={tiny_model(family)}"
    budget = ["--data.image={max_pixels: 4096}", "--data.num_workers=0", "--no-sharing-estimate"]
    assert main(["inspect", "--config", f"configs/{name}.yaml", model, *budget]) == 0
    assert "fit would stop" not in capsys.readouterr().out


def test_a_config_still_trains_and_exports(project, tiny_model, monkeypatch):
    monkeypatch.chdir(project)
    model = f"--model.model_name_or_path={tiny_model('qwen2_audio')}"
    assert main(["fit", "--config", "configs/speech.yaml", model, *SMALL]) == 0
    assert Path("runs/speech/adapter/adapter_model.safetensors").exists()


def test_the_examples_still_train(project, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures, chats = (str(project / "runs" / "shapes" / f"{name}.jsonl") for name in ("pictures", "chats"))
    assert example("own_module")(tiny_model("idefics3"), pictures).callback_metrics["val_loss"].isfinite()
    assert weights(example("manual_optimization")(tiny_model("llama"), chats)).isfinite().all()
    losses = example("plain_loop")(tiny_model("llama"), chats)
    assert losses[-1] < losses[0]
    pairs = write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 12))
    assert weights(example("own_dpo")(tiny_model("qwen2_vl"), pairs)).isfinite().all()
