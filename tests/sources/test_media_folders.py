import json
import pickle

import fsspec
import pytest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.filters import parse_filters
from tests.sources.rows import answers, chat


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, text in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        return tmp_path / "data"

    return write


def media_and_answers(source, root):
    rows = [source.read(row) for row in range(len(source))]
    media = [[(item.kind, item.source.removeprefix(f"{root}/")) for item in row.media] for row in rows]
    return list(zip(media, answers(source), strict=True))


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_faces_folders_give_each_file_name_as_media_of_its_kind(folder, opened, name):
    rows = [("a.PNG", "A"), ("clips/b.wav", "B"), ("c.mp4", "C")]
    lines = [json.dumps({"file_name": file, "text": text}) for file, text in rows]
    content = "\n".join(["file_name,text", *map(",".join, rows)] if name.endswith("csv") else lines)
    root = folder({f"train/{name}": content, f"test/{name}": content.replace("A", "T"), "train/a.PNG": ""})
    assert media_and_answers(opened(root, split="train"), root) == [
        ([(kind, f"train/{file}")], text) for kind, (file, text) in zip(["image", "audio", "video"], rows, strict=True)
    ]
    only_b = opened(root / "train", filters=parse_filters({"file_name": "clips/b.wav"}))
    assert [bool(only_b.read(row)) for row in range(3)] == [False, True, False]


def test_a_list_of_file_names_and_a_choice_of_columns_are_followed(folder, opened):
    root = folder({"metadata.jsonl": json.dumps(chat(file_names=["a.jpg", "b.jpg"], mask="m.png"))})
    assert media_and_answers(opened(root, ignore=("mask",)), root) == [([("image", "a.jpg"), ("image", "b.jpg")], "A")]
    assert media_and_answers(opened(root, columns={"image": "mask"}), root) == [([("image", "m.png")], "A")]
    assert media_and_answers(opened(root, ignore=("file_names", "mask")), root) == [([], "A")]


CAPTIONED = {"train.jpg": "", "train.txt": "\ufeffA train.\r\nIt is red.\r\n", "x/b.1.PNG": "", "x/b.1.PNG.txt": "B"}
EXPECTED = [([("image", "train.jpg")], "A train.\nIt is red."), ([("image", "x/b.1.PNG")], "B")]


def test_media_with_captions_beside_them_are_caption_rows(folder, opened):
    root = folder(CAPTIONED | {"README.txt": "Notes", "._train.jpg": ""})
    source = pickle.loads(pickle.dumps(opened(root, split="train")))
    assert media_and_answers(source, root) == EXPECTED
    assert source.locate(1) == (f"{root}/x/b.1.PNG", 1)
    assert media_and_answers(opened(root / "*.jpg"), root) == EXPECTED[:1]
    folder({"train.txt": "Edited"})
    assert (answers(edited := opened(root)), edited.key != source.key) == (["Edited", "B"], True)


def test_captions_are_read_from_a_server(tmp_path, opened):
    root = f"memory:///{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/{name}": text.encode() for name, text in CAPTIONED.items()})
    assert media_and_answers(opened(root), root) == EXPECTED


def test_a_file_that_lacks_its_partner_is_reported(folder, opened):
    root = folder(CAPTIONED | {"a.jpg": "", "b.jpg": "", "b.txt": " \n", "lost.txt": "No image"})
    source = opened(root)
    for row, cause in {0: "has no caption", 1: "caption is empty", 4: "name of this caption"}.items():
        with pytest.raises(BadSampleError, match=cause):
            source.read(row)
    assert (len(source), source.locate(4)) == (5, (f"{root}/lost.txt", 1))
    with pytest.raises(ConfigError, match="without the media beside it"):
        opened(root / "t*.txt")
    assert answers(opened(root / "t*.txt", columns={"text": "text"})) == ["A train.", "It is red."]


def test_captioned_media_are_split_by_their_folders(folder, opened):
    root = folder({"train/test.jpg": "", "train/test.txt": "A", "test/b.jpg": "", "test/b.txt": "B"})
    assert [answers(opened(root, split=split)) for split in ("train", "test")] == [["A"], ["B"]]
    with pytest.raises(ConfigError, match="Set `split`"):
        opened(root)


def test_text_beside_media_that_it_does_not_caption_is_not_taken_for_plain_text(folder, opened):
    with pytest.raises(ConfigError, match="no data file for its media"):
        opened(folder({"captions.txt": "a.jpg A cat", "images/a.jpg": ""}))


def test_a_small_table_does_not_hide_captioned_media(folder, opened):
    with pytest.raises(ConfigError, match="several kinds"):
        opened(folder(CAPTIONED | {"a.jsonl": json.dumps(chat())}))


def test_a_folder_of_text_leaves_out_its_readme(folder, opened):
    assert answers(opened(folder({"a.txt": "A", "x/b.txt": "B", "README.txt": "C", "LICENSE.txt": "D"}))) == ["A", "B"]


def test_a_json_file_beside_each_image_does_not_hide_the_images(folder, opened):
    root = folder({"0.jpg": "", "0.json": json.dumps({"caption": "A cat.", "url": "https://example.com/cat.jpg"})})
    with pytest.raises(ConfigError, match=r"does not name 0\.jpg"):
        opened(root)
    folder({"0.txt": "A cat."})
    with pytest.raises(ConfigError, match=r"set `path` to .*/\*\.jpg"):
        opened(root)
    assert media_and_answers(opened(root / "*.jpg"), root) == [([("image", "0.jpg")], "A cat.")]
    (root / "0.txt").unlink()
    folder({"0.json": json.dumps(chat(image="0.jpg"))})
    assert media_and_answers(opened(root), root) == [([("image", "0.jpg")], "A")]
