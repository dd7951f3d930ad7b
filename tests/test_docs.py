"""The manual's examples. A `python` block is run, a `py` block is a fragment, and a `json` block holds rows."""

import csv
import inspect
import json
import pkgutil
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from lightning import Trainer

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.cli.main import main
from mm_datamodule.encoding import families
from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.mixture import DatasetSpec, Registry, options, resolve_mixture
from mm_datamodule.sources.parsing.columns import check_column_names
from mm_datamodule.sources.parsing.rows import RowParser
from tests.media_files import write_image
from tests.rows import chat, write_rows

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))
CONFIG_KEYS = {"data", "model", "trainer", "seed_everything", "ckpt_path"}
DATASET_OPTIONS = list(options._readers(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language, pages=(README, *PAGES)):
    return pytest.mark.parametrize("page", [page for page in pages if blocks(page, language)], ids=lambda p: p.name)


@pages_with("python", PAGES)
def test_the_python_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "_FAMILIES", list(families._FAMILIES))
    namespace = {"__name__": "snippets"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


def test_the_readme_trains_on_its_own_row(tmp_path, monkeypatch, tiny_model, recwarn):
    monkeypatch.chdir(tmp_path)
    [script], [row] = blocks(README, "python"), blocks(README, "json")
    Path("train.jsonl").write_text(row)
    write_image(tmp_path / "cat.jpg", 64, 48)
    namespace = {"__name__": "snippets"}
    exec(script.replace("HuggingFaceTB/SmolVLM-256M-Instruct", tiny_model("idefics3")), namespace)
    assert namespace["trainer"].global_step == 1
    assert [str(warning.message) for warning in recwarn if "val_dataloader" in str(warning.message)] == []


@pytest.mark.slow
def test_the_readmes_commands_lead_from_a_row_to_a_merged_model(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    [row], [script] = blocks(README, "json"), [block for block in blocks(README, "bash") if "$model" in block]
    Path("train.jsonl").write_text(row)
    write_image(tmp_path / "cat.jpg", 64, 48)
    for command in script.replace("\\\n", "").replace("$model", tiny_model("idefics3")).splitlines()[1:]:
        assert main(shlex.split(command)[1:]) == 0, command
    assert Path("adapter/adapter_config.json").exists()
    assert Path("tuned/model.safetensors").exists()


@pytest.mark.slow
def test_the_config_for_early_stopping_stops_a_run_that_does_not_learn(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    [block] = [block for block in blocks(DOCS / "finetuner.md", "yaml") if "EarlyStopping" in block]
    Path("run.yaml").write_text(block)
    write_rows(tmp_path / "rows.jsonl", [chat(f"What is {n} + 1?", f"It is {n + 1}.") for n in range(20)])
    model = f"--model.model_name_or_path {tiny_model('llama')} --model.learning_rate 1e-30 --model.export_dir best"
    data = "--data.mixture rows.jsonl --data.max_length 256 --data.num_workers 0"
    trainer = "--trainer.max_epochs 9 --trainer.accelerator cpu --trainer.logger CSVLogger --trainer.logger.save_dir ."
    assert main(f"fit --config run.yaml {model} {data} {trainer}".split()) == 0
    logged = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert len([line for line in logged if line["val_loss"]]) == 1 + 3
    assert Path("best/model.safetensors").exists()


@pytest.mark.slow
def test_the_troubleshooting_commands_run_and_print_what_is_quoted(tmp_path, monkeypatch, tiny_model, capsys):
    monkeypatch.chdir(tmp_path)
    page = DOCS / "troubleshooting.md"
    write_image(tmp_path / "a.jpg", 64, 48)
    write_rows(tmp_path / "rows.jsonl", [chat(f"What is {n} + 1?", f"It is {n + 1}.", ["a.jpg"]) for n in range(90)])
    config = {
        "model": {"model_name_or_path": tiny_model("idefics3"), "learning_rate": 1e-2},
        "data": {"mixture": "rows.jsonl", "max_length": 128, "num_workers": 0},
        "trainer": {"accelerator": "cpu", "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    for command in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        assert main(shlex.split(command, comments=True)[1:]) == 0, command
    [labelled] = [block for block in blocks(page, "text") if "⟦" in block]
    assert labelled in capsys.readouterr().out
    logged = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    losses = [float(line["train_loss"]) for line in logged if line["train_loss"]]
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 2


@pages_with("py")
def test_python_fragments_compile(page):
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")


def dataset_specs(document):
    """Validate the registry that a YAML snippet is or holds, and return its datasets."""
    registry = document.get("data", {}).get("registry") if set(document) <= CONFIG_KEYS else document
    if not isinstance(registry, dict):
        return []
    loaded = Registry.load(registry)
    for name, entry in loaded.entries.items():
        if entry.is_mixture:
            resolve_mixture(name, loaded)
    return [entry.spec() for entry in loaded.entries.values() if not entry.is_mixture]


def arguments_of(*kinds):
    return {name for kind in kinds for name in inspect.signature(kind).parameters}


@pages_with("yaml")
def test_yaml_snippets_are_valid_registries_or_name_real_arguments(page):
    for document in map(yaml.safe_load, blocks(page, "yaml")):
        for spec in dataset_specs(document):
            check_column_names(spec)
        for section, kind in (("data", MultimodalDataModule), ("model", FineTuner), ("trainer", Trainer)):
            given, known = document.get(section, {}), arguments_of(kind)
            if "class_path" in given:
                known |= arguments_of(pkgutil.resolve_name(given["class_path"]))
                given = given["init_args"]
            assert set(given) <= known


def json_values(text):
    while text := text.strip():
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def complaints(row, spec):
    """What a user would be told about this row."""
    if "type" in row:  # a content part on its own
        row = {"messages": [{"role": "user", "content": [row]}]}
    reads = "pairs" if any("rejected" in column for column in row) else "rated" if "rewards" in row else "answers"
    try:
        parsed = RowParser(replace(spec, filters=(), reads=reads), "/data").parse(row)
    except (BadSampleError, AmbiguousRowError) as error:
        return [str(error)]
    return [notice.text for notice in parsed.notices if notice.kind in ("warning", "unread")]


@pages_with("json")
def test_example_rows_are_read_whole_by_default_or_under_a_dataset_of_their_page(page):
    specs = [DatasetSpec(name="plain", path="rows.jsonl")]
    specs += [spec for block in blocks(page, "yaml") for spec in dataset_specs(yaml.safe_load(block))]
    for block in blocks(page, "json"):
        for row in json_values(block):
            assert not all(complaints(row, spec) for spec in specs), (row, complaints(row, specs[0]))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pages_with("bash")
def test_shell_snippets_name_files_and_make_targets_that_exist(page):
    text = "".join(blocks(page, "bash"))
    paths = re.findall(r"(?<![\w/])(?:configs|examples|benchmarks)/[\w/-]+\.\w+", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"^make ([\w-]+)", text, re.M)) <= set(targets)


def test_migration_tables_name_real_settings_of_ours():
    known = {
        "data": arguments_of(MultimodalDataModule),
        "model": arguments_of(FineTuner, PreferenceTuner),
        "trainer": arguments_of(Trainer),
        "dataset": set(DATASET_OPTIONS),
    }
    named = re.findall(r"`(data|model|trainer|dataset)\.(\w+)", (DOCS / "migrating.md").read_text())
    assert named
    assert [(section, name) for section, name in named if name not in known[section]] == []


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_migration_tables_name_real_arguments_of_trl(method):
    trl = pytest.importorskip("trl")
    section = (DOCS / "migrating.md").read_text().split(f"### `{method}Trainer`")[1].split("\n#")[0]
    named = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.M))))
    assert named
    assert named - arguments_of(getattr(trl, f"{method}Config"), getattr(trl, f"{method}Trainer")) == set()


def test_every_dataset_option_is_documented():
    page = (DOCS / "mixtures.md").read_text()
    assert [name for name in DATASET_OPTIONS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("kind, page", [(MultimodalDataModule, "configuration.md"), (FineTuner, "finetuner.md")])
def test_every_argument_is_documented(kind, page):
    text = (DOCS / page).read_text()
    assert [name for name in arguments_of(kind) if f"`{name}`" not in text] == []
