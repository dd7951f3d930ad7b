"""No command writes a URL's secrets anywhere, and a run goes on under renewed ones."""

import json
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from benchmarks import servers
from tests.media_files import write_image
from tests.rows import chat, write_rows


def everything_in(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        if zipfile.is_zipfile(path):  # a checkpoint
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())
        yield path, path.read_bytes()


@pytest.mark.slow
def test_no_output_holds_a_secret_and_a_resume_takes_a_renewed_one(command, tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(servers, "unquote", lambda path: urlsplit(path).path)  # the server takes any signature
    rows = [chat("what", f"that {number}", ["a.png" if number else "gone.png"]) for number in range(12)]
    write_rows(tmp_path / "served/rows.jsonl", rows)
    write_image(tmp_path / "served/a.png", 56, 56)

    def run(line, secret):
        url = web.url.replace("://", f"://me:{secret}@") + f"/rows.jsonl?X-Amz-Signature={secret}"
        data = dict(mixture=url, predict_mixture=url, max_length=64, num_workers=0, max_bad_fraction=0.5)
        model = dict(model_name_or_path=tiny_model("qwen2_vl"), generate_kwargs={"max_new_tokens": 1})
        Path("run.yaml").write_text(json.dumps(dict(model=model, data=data, trainer={"accelerator": "cpu"})))
        outcome = command(f"{line} --config run.yaml")
        Path("run.yaml").unlink()
        assert outcome.status == 0, outcome.err
        assert "SECRET" not in outcome.out + outcome.err + caplog.text, line

    with servers.web_server(tmp_path / "served") as web:
        for line in ("inspect --html report.html", "inspect --json", "show --step 0", "fit --trainer.max_steps 1"):
            run(line, "SECRET-1")
        for line in ("fit --trainer.max_steps 2 --ckpt_path last", "predict"):
            run(line, "SECRET-2")
    assert {path.name for path, content in everything_in(tmp_path) if b"SECRET" in content} == set()
    [predictions] = tmp_path.rglob("predictions*.jsonl")
    assert {json.loads(line)["file"] for line in predictions.read_text().splitlines()} == {f"{web.url}/rows.jsonl"}
    assert max(torch.load(path)["global_step"] for path in tmp_path.rglob("*.ckpt")) == 2
    assert "Restoring states" in caplog.text
