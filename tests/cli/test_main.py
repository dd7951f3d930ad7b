import io
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mm_datamodule.cli.main import main

HELP_OF_EACH = """
import sys
from mm_datamodule.cli.main import main
for command in ([], ["inspect"], ["show"], ["index"], ["verify"], ["export"]):
    try:
        main([*command, "--help"])
    except SystemExit as end:
        assert end.code == 0
assert not {"torch", "transformers", "lightning"} & set(sys.modules)
"""


def test_help_needs_no_torch():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", HELP_OF_EACH], capture_output=True, text=True, timeout=60, cwd=root)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: mm-datamodule") == 6


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("inspect", "--config"),
        ("inspect run.yaml", "--config run.yaml"),
        ("inspect --config", "needs a value"),
        ("inspect -c gone.yaml", "gone.yaml"),
        ("inspect -c .", "config"),
        ("inspect -c rows.jsonl", "rows.jsonl"),
        ("inspect -c run.yaml --data.max_lenght 8", "max_lenght"),
        ("inspect -c run.yaml --data.max_length many", "many"),
        ("inspect -c run.yaml --data.mixture gone.jsonl", "gone.jsonl"),
        ("inspect -c run.yaml --world-size 0", "--world-size"),
        ("inspect -c run.yaml --trainer.num_nodes 0", "num_nodes"),
        ("inspect -c run.yaml --trainer.limit_train_batches 0", "limit_train_batches"),
        ("inspect -c run.yaml --html rows.jsonl", ".html"),
        ("inspect --data.mixture rows.jsonl", "max_length"),
        ("inspect ./gone rows.jsonl", "gone does not exist"),
        ("inspect -c run.yaml --data.mixture someone/alpaca", "`hub: someone/alpaca`"),
        ("show -c run.yaml --step -1", "-1"),
        ("show -c run.yaml --step 1 --row 1", "not for both"),
        ("show -c run.yaml --json", "--step"),
        ("show -c run.yaml --dataset '\x1b[2J'", "\\x1b"),
        ("index -c run.yaml --shard 17/16", "17/16"),
        ("index -c run.yaml --shard 1/2 --clear", "not allowed"),
        ("index -c run.yaml --data.cache_dir rows.jsonl", "rows.jsonl"),
        ("export rows.jsonl out", "neither a whole checkpoint"),
        ("verify -c run.yaml", "model_name_or_path"),
    ],
)
def test_a_mistake_is_one_message_and_a_failure(command, line, named):
    status, out, err = command(line)
    assert (status, out) == (1, "")
    assert err.count("error: ") == 1
    assert named in err
    assert "\x1b" not in err


@pytest.mark.parametrize("name", ["fit", "inspect"])
@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("data:\n  mixture: rows.jsonl #10\n", "rows.jsonl#10"),
        ("data:\n  val_mixture:\n  - rows.jsonl #10\n", "rows.jsonl#10"),
        ("data:\n  registry:\n    mixtures:\n      some: rows.jsonl #10\n", "rows.jsonl#10"),
        ("data: {seed: 1}\ntrainer: {}\ndata: {shuffle: false}\n", "'data' is written twice"),
        ("data:\n\tseed: 1\n", "line 2"),
        ("", "empty"),
        ("trainer: 3\n", "`trainer` is 3"),
        ("data:\n- seed: 1\n", "must hold settings"),
        ("data: {seed: 1}".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_config_that_yaml_would_misread_is_refused(command, name, written, named):
    Path("more.yaml").write_bytes(written if isinstance(written, bytes) else written.encode())
    status, _, err = command(f"{name} -c run.yaml --config=more.yaml")
    assert status == 1
    assert "more.yaml" in err
    assert named in err


@pytest.mark.parametrize("section", ["model", "data", "trainer"])
def test_a_section_with_all_its_lines_commented_out_sets_nothing(command, capsys, section):
    Path("base.yaml").write_text("model: {model_name_or_path: none, learning_rate: 0.5}\ntrainer: {num_nodes: 2}\n")
    Path("more.yaml").write_text(f"seed_everything: 1\n{section}:\n  # name: value\n")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config=run.yaml", "--config=base.yaml", "--config=more.yaml", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["learning_rate"], config["data"]["max_length"], config["trainer"]["num_nodes"]) == (
        0.5,
        32,
        2,
    )
    assert command("inspect -c run.yaml -c more.yaml --json").json["datasets"][0]["rows"] == 60


def test_other_comments_in_a_config_stay_comments(command):
    Path("more.yaml").write_text("data:\n  mixture: rows.jsonl#50 # half\n  max_length: 32 #64\n")
    assert command("inspect -c run.yaml -c more.yaml --json").json["datasets"][0]["rows"] == 30


def test_a_pipe_in_a_narrow_encoding_gets_escapes(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["show", "--config=run.yaml"]) == 0
    assert rb"\u27e6" in pipe.buffer.getvalue()
