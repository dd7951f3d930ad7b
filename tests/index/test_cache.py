import errno
import os
import signal
from pathlib import Path

import pytest
from PIL import ImageFile

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import DataError
from mm_datamodule.index import cache
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter
from tests.media_files import write_video
from tests.processes import on_ranks, outcomes_of_ranks
from tests.rows import chat, ids_in, write_chats, write_numbered, write_rows


@pytest.fixture
def measured(monkeypatch):
    """The rows that this process measures, by dataset. Small datasets are measured in it."""
    seen, measure = [], OpenDataset.measure
    monkeypatch.setattr(
        OpenDataset, "measure", lambda self, rows: seen.append((Path(self.name).stem, len(rows))) or measure(self, rows)
    )
    monkeypatch.setattr("mm_datamodule.index.build.usable_cores", lambda: 1)

    def take():
        taken, seen[:] = sorted(seen), []
        return taken

    return take


def loader(mixture, model=None, **settings):
    return MultimodalDataModule(
        model, mixture=mixture, **{"max_length": 300, "num_workers": 0} | settings
    ).train_dataloader()


def test_only_what_changes_the_numbers_is_measured_again(tmp_path, tiny_model, measured):
    model, pictures = tiny_model("qwen2_vl"), write_chats(tmp_path / "pictures.jsonl", 6, image_every=2)
    write_video(tmp_path / "clip.mp4")
    clips = write_rows(tmp_path / "clips.jsonl", [chat("<video>what", "that") | {"videos": ["clip.mp4"]}])
    loader([pictures, clips], model)
    assert measured() == [("clips", 1), ("pictures", 6)]
    loader([pictures + "*2", clips], model, seed=4, batching="pad", val_fraction=0.2)
    assert measured() == []
    loader([pictures, clips], model, max_length=400)
    assert measured() == [("clips", 1)]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content[-1].text }}<|im_end|>{% endfor %}"
    text = write_chats(tmp_path / "text.jsonl", 2)
    for change in ({}, {"image": {"max_pixels": 4000}}, {"train_on": "all"}, {"chat_template": template}):
        loader(text, model, **{"train_on": "all" if "chat_template" in change else "assistant"} | change)
        assert measured() == [("text", 2)], change
    loader(text, tiny_model("llama"))
    assert measured() == [("text", 2)]


def test_indexing_decodes_no_pixels(tmp_path, tiny_model, monkeypatch):
    rows = write_chats(tmp_path / "rows.jsonl", 6, image_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("pixels were decoded"))
        planned = loader(rows, tiny_model("idefics3"))
    assert len(list(planned)) == len(planned)


def test_an_edited_file_and_an_older_format_are_measured_again(tmp_path, measured, monkeypatch):
    rows = write_numbered(tmp_path / "rows.jsonl", range(5))
    loader(rows)
    write_numbered(Path(rows), range(1, 6))
    assert sorted(ids_in(list(loader(rows)))) == [1, 2, 3, 4, 5]
    monkeypatch.setattr(cache, "FORMAT_VERSION", 0)
    loader(rows)
    assert measured() == [("rows", 5)] * 3


def test_the_cache_holds_no_pickle_and_a_damaged_one_is_rebuilt(tmp_path):
    rows = write_numbered(tmp_path / "rows.jsonl", range(600))
    loader(rows)
    [file] = (tmp_path / "cache" / "index").rglob("*.arrays")
    assert all(array.dtype.kind in "iu" for array in ArrayFile(file).arrays.values())
    file.write_bytes(file.read_bytes()[:200])
    assert sorted(ids_in(list(loader(rows)))) == list(range(600))


def _index_until_killed(rows):
    save, saved = ArrayWriter.finish, []

    def save_two(writer, notes=None):
        if not isinstance(notes, dict) or "has_video" not in notes:  # it is no chunk of the index
            return save(writer, notes)
        if len(saved) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        saved.append(save(writer, notes))

    ArrayWriter.finish = save_two
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    loader(rows)


@pytest.mark.slow
def test_indexing_goes_on_from_its_finished_chunks_after_a_kill(tmp_path, measured):
    rows = write_numbered(tmp_path / "rows.jsonl", [n % 900 for n in range(1024)])
    assert outcomes_of_ranks(_index_until_killed, rows, ranks=1) == [-signal.SIGKILL]
    assert len(ids_in(list(loader(rows)))) == 1024
    assert measured() == [("rows", 256)] * 2


def test_a_full_disk_is_named_and_leaves_the_cache_usable(tmp_path, measured, monkeypatch):
    rows, finish, calls = write_numbered(tmp_path / "rows.jsonl", range(768)), ArrayWriter.finish, []

    def fill_up(writer, notes=None):
        if not isinstance(notes, dict) or "has_video" not in notes:  # it is no chunk of the index
            return finish(writer, notes)
        calls.append(finish(writer, notes))
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ArrayWriter, "finish", fill_up)
    with pytest.raises(DataError, match=r"(?s)No space left.*cache_dir"):
        loader(rows)
    measured()
    assert sorted(ids_in(list(loader(rows)))) == list(range(768))
    assert measured() == [("rows", 256)] * 2
    assert not list((tmp_path / "cache").rglob("*.partial"))


def _one_job(rows):
    return ids_in(list(loader(rows)))


@pytest.mark.slow
def test_two_jobs_at_once_share_one_cache(tmp_path):
    first, second = on_ranks(_one_job, write_numbered(tmp_path / "rows.jsonl", [n % 900 for n in range(3000)]))
    assert first == second
    assert sorted(first) == sorted(n % 900 for n in range(3000))
