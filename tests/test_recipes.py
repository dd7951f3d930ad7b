"""docs/recipes.md's commands, through the real entry point, with tiny models in place of the published ones."""

import csv
import json
import math
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from mm_datamodule import FineTuner
from mm_datamodule.cli.main import main
from tests import tiny
from tests.lightning_parts import weights
from tests.processes import on_ranks

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "recipes.md").read_text()
FAMILIES = {
    "align_projector": "idefics3",
    "full_tuning": None,  # it starts from the first stage's export
    "vqa": "qwen3_vl",
    "grounding": "qwen2_5_vl",
    "reasoning": "qwen2",
    "agent": "qwen2",
    "pretraining": "idefics3",
    "dpo": "qwen2_5_vl",
    "speech": "qwen2_audio",
    "anneal": "idefics3",
    "long_video": "qwen3_vl",
}
SMALL = shlex.split(
    "--trainer.accelerator=cpu --trainer.max_steps=2 --trainer.num_sanity_val_steps=0 "
    "--trainer.enable_progress_bar=false --data.num_workers=0 --data.max_length=640 --data.global_batch_size=1"
)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    runpy.run_path(str(ROOT / "examples" / "draw_shapes.py"))["main"](folder := tmp_path_factory.mktemp("shapes"))
    return folder


@pytest.fixture(autouse=True)
def _checkout(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    Path("runs").mkdir()
    Path("runs/shapes").symlink_to(shapes)


@pytest.fixture
def run(tiny_model, capsys):
    """Runs the page's command that begins with these words, and returns what it prints."""

    def run(beginning, *more):
        line = re.search(rf"^mm-datamodule ({beginning}.*)", PAGE, re.M)[1]
        command, _, config, *own = shlex.split(line)
        family = FAMILIES[Path(config).stem]
        model = [f"--model.model_name_or_path={tiny_model(family)}"] if family else []
        budget = ["--data.image={max_pixels: 4096}"] if "max_pixels" in Path(config).read_text() else []
        capsys.readouterr()
        assert main([command, "--config", config, *model, *SMALL, *budget, *own, *more]) == 0
        return capsys.readouterr().out

    return run


def logged(folder, name):
    files = sorted(Path("runs", folder).rglob("metrics.csv"))
    return [
        float(line[name]) for one in files for line in csv.DictReader(one.read_text().splitlines()) if line.get(name)
    ]


def first_row(name):
    return json.loads(Path(f"runs/shapes/{name}.jsonl").read_text().splitlines()[0])


def labelled(shown):
    return " ".join(" ".join(re.findall("⟦(.*?)⟧", shown, re.S)).split()).removesuffix(" Labelled tokens")  # the legend


def changed(before, after):
    """The parts of an Idefics3 model whose weights differ."""
    before, after = (AutoModelForImageTextToText.from_pretrained(folder).model for folder in (before, after))
    return {name for name, part in after.named_children() if not weights(part).equal(weights(getattr(before, name)))}


def has_learnt(adapter):
    return any(one.any() for name, one in load_file(f"{adapter}/adapter_model.safetensors").items() if "lora_B" in name)


def test_every_config_is_run_by_a_test():
    elsewhere = {"datasets", "quickstart", "ddp", "fsdp", "qwen2_5_vl_lora"}  # in cli/test_trainer.py
    assert {path.stem for path in (ROOT / "configs").iterdir()} == elsewhere | set(FAMILIES)


def test_the_pages_rows_have_the_columns_of_the_drawn_ones(shapes):
    drawn = [set(first_row(path.stem)) for path in shapes.glob("*.jsonl")]
    shown = [set(json.loads(block)) for block in re.findall(r"^```json\n(.*?)^```", PAGE, re.M | re.S)]
    assert shown
    assert [columns for columns in shown if columns not in drawn] == []


def test_alignment_trains_the_projector_alone_and_full_tuning_goes_on_with_everything(run, tiny_model):
    run("fit --config configs/align_projector.yaml")
    run("fit --config configs/full_tuning.yaml")
    assert changed(tiny_model("idefics3"), "runs/align_projector/model") == {"connector"}
    assert changed("runs/align_projector/model", "runs/full_tuning/model") == {
        "vision_model",
        "connector",
        "text_model",
    }


def test_vqa_shares_images_and_validates_on_others(run):
    assert "shared" in run("inspect --config configs/vqa.yaml").lower()
    run("fit --config configs/vqa.yaml")
    assert min(logged("vqa", "data/shared_tokens_fraction")) > 0.1
    trained, held_out = (
        {json.loads(line)["image"] for line in Path(f"runs/shapes/{name}.jsonl").read_text().splitlines()}
        for name in ("questions", "held_out_questions")
    )
    assert not trained & held_out


def test_grounding_trains_on_boxes_and_dpo_starts_from_its_merged_adapter(run):
    shown = run("show --config configs/grounding.yaml")
    assert re.search(r"<\|box_start\|>\(\d+,\d+\),\(\d+,\d+\)<\|box_end\|>", labelled(shown))
    run("fit --config configs/grounding.yaml")
    assert has_learnt("runs/grounding/adapter")

    arguments = shlex.split(re.search(r"^mm-datamodule (export .*)", PAGE, re.M)[1])
    assert main(arguments) == 0
    folders = arguments[1:3]
    adapted = PeftModel.from_pretrained(tiny.build("qwen2_5_vl")[0], folders[0])
    tokens, merged = torch.arange(20, 40)[None], AutoModelForImageTextToText.from_pretrained(folders[1])
    torch.testing.assert_close(merged(input_ids=tokens).logits, adapted(input_ids=tokens).logits, atol=1e-4, rtol=0)
    assert not weights(merged).equal(weights(tiny.build("qwen2_5_vl")[0]))

    run("fit --config configs/dpo.yaml --model")
    assert json.loads(Path("runs/dpo/adapter/adapter_config.json").read_text())["base_model_name_or_path"].endswith(
        folders[1]
    )
    assert has_learnt("runs/dpo/adapter")
    assert logged("dpo", "train_loss")[0] == pytest.approx(math.log(2), abs=0.03)  # the model is its own reference


def test_reasoning_labels_the_reasoning_of_every_answer(run):
    shown = labelled(run("show --config configs/reasoning.yaml"))
    answers = first_row("reasoning")["messages"][1::2]
    assert [answer["reasoning_content"] in shown for answer in answers] == [True] * 3
    run("fit --config configs/reasoning.yaml", "--data.global_batch_size=4")  # a single pack may share nothing
    assert max(logged("reasoning", "data/shared_tokens_fraction")) > 0.1


def test_an_agents_every_call_and_its_final_answer_are_labelled_once(run):
    small = "--data.max_length=400", "--data.global_batch_size=2"
    shown, messages = run("show --config configs/agent.yaml", *small), first_row("trajectories")["messages"]
    assert "sample 2 of" in shown
    assert re.findall(r'"place": (\d+)', labelled(shown)) == [str(place) for place in range(1, len(messages) // 2)]
    assert labelled(shown).endswith(messages[-1]["content"] + "<|im_end|>")
    run("fit --config configs/agent.yaml", *small)
    assert max(logged("agent", "data/shared_tokens_fraction")) > 0.1


def test_pretraining_loses_nothing_of_its_long_documents(run):
    assert len(first_row("books")["text"].split()) > 640
    report = run("inspect --config configs/pretraining.yaml")
    assert float(re.search(r"^books .* ([\d.]+)%", report, re.M)[1]) == pytest.approx(80, abs=2)
    assert "max_length loses" not in report and "would stop" not in report
    run("fit --config configs/pretraining.yaml")
    assert max(logged("pretraining", "data/share/books")) > 0.5


def test_speech_labels_the_transcript_after_the_registrys_prompt(run):
    shown = run("show --config configs/speech.yaml")
    assert "Transcribe this." in shown
    assert labelled(shown) == first_row("speech")["text"] + "<|im_end|>"
    run("fit --config configs/speech.yaml")
    assert has_learnt("runs/speech/adapter")


@pytest.mark.slow
def test_long_video_is_split_between_two_processes_and_trains_as_in_one(run, tiny_model):
    short = "--data.video={max_tokens: 300}", "--trainer.precision=32"
    assert "FSDP" in run("inspect --config configs/long_video.yaml", *short, "--data.global_batch_size=4")
    fit = ["fit", "--config=configs/long_video.yaml", f"--model.model_name_or_path={tiny_model('qwen3_vl')}", *SMALL]
    two = "--trainer.devices=2", "--trainer.strategy.init_args.data_parallel_size=2"
    assert on_ranks(main, [*fit, *short, *two]) == [0, 0]
    one = "--trainer.devices=1", "--trainer.strategy=auto", "--data.context_parallel=1"
    run("fit --config configs/long_video.yaml", *short, *one, "--trainer.default_root_dir=runs/whole")
    assert len(logged("whole", "train_loss")) == 2
    for name in ("train_loss", "grad_norm"):
        assert logged("long_video", name) == pytest.approx(logged("whole", name), rel=1e-4)


def test_annealing_changes_the_mixture_at_its_step(run):
    assert "questions" in run("inspect --config configs/anneal.yaml", "--trainer.max_steps=1000")
    sooner = "--data.mixture_schedule=[{step: 2, mixture: best}]"
    run("fit --config configs/anneal.yaml", sooner, "--trainer.max_steps=4")
    assert [share > 0 for share in logged("anneal", "data/share/questions")] == [False, False, True, True]
    assert [share > 0 for share in logged("anneal", "data/share/pictures")] == [True, True, False, False]


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Starts the SLURM script in a job's environment, with an `srun` that does as it is told."""
    job = dict(JOB_ID=77, JOB_NAME="train", NTASKS=1, NTASKS_PER_NODE=1, JOB_NUM_NODES=1, CPUS_PER_TASK=1)
    job |= dict(PROCID=0, LOCALID=0, NODEID=0)
    Path("bin").mkdir()

    def submit(srun, *arguments):
        for name, body in {"srun": srun, "scontrol": 'echo "$@" >> requeued'}.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
            Path("bin", name).chmod(0o755)
        return subprocess.Popen(
            ["bash", ROOT / "examples" / "train.sbatch", *arguments], stdout=subprocess.PIPE, text=True
        )

    environment = {f"SLURM_{name}": str(value) for name, value in job.items()}
    with mock.patch.dict(os.environ, environment, PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}", SAVE_EVERY="3"):
        yield submit


def task_of(submit, *arguments):
    """The arguments that the script gives to mm-datamodule."""
    words = submit('printf "%s\\n" "$@"', *arguments).communicate(timeout=30)[0].splitlines()
    return words[words.index("mm-datamodule") + 1 :]


@pytest.mark.slow
def test_a_slurm_job_outlives_its_time_limit_a_pre_emption_and_a_lost_node(submit, tiny_model):
    """The task runs in this process, which saves importing torch for each start."""
    settings = *SMALL, f"--model.model_name_or_path={tiny_model('qwen2')}", "--trainer.max_steps=7"

    def start(name, step=None, event=None):
        def note(module, _optimizer):
            steps.append(module.global_step)
            if module.global_step == step:
                event()

        task = task_of(submit, "configs/reasoning.yaml", f"runs/{name}", *settings, f"--model.export_dir=out/{name}")
        with mock.patch.object(FineTuner, "on_before_optimizer_step", note):
            assert main(task) == 0

    def lose_the_node():
        raise MemoryError

    steps = []
    for step, event, ending in [
        (0, lambda: signal.raise_signal(signal.SIGUSR1), SIGTERMException),
        (1, lambda: signal.raise_signal(signal.SIGTERM), SIGTERMException),
        (4, lose_the_node, MemoryError),
        (4, lambda: signal.raise_signal(signal.SIGUSR1), SIGTERMException),
    ]:
        with pytest.raises(ending):
            start("a job", step, event)
    start("a job")
    assert steps == [0, 1, 2, 3, 4, 3, 4, 5, 6]  # only the lost node costs any, back to the save after step 2
    assert Path("requeued").read_text() == "requeue 77\n" * 2
    start("whole")
    assert Path("out/a job/model.safetensors").read_bytes() == Path("out/whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_the_slurm_script_waits_for_its_ranks_after_a_sigterm(submit):
    script = submit("kill -TERM $PPID; sleep 0.2; echo saved", "any.yaml", "job")
    assert script.communicate(timeout=30)[0] == "saved\n"
    assert script.returncode == 0
