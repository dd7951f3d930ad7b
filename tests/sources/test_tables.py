import io
import json
import pickle
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.sources.containers.json_rows import JsonRows
from mm_datamodule.types.budgets import Limits
from tests.sources.rows import answers, chat, numbered, turns, write_jsonl

ROWS = [
    {"images": [{"bytes": bytes([n]) * 50, "path": "gone.jpg"}], "texts": [{"user": "Q", "assistant": str(n)}]}
    for n in range(7)
]


def write_ipc(new, compression=None):
    def write(table, path):
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, max_chunksize=3)

    return write


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=3),
    "stream.arrow": write_ipc(pa.ipc.new_stream),
    "file.ARROW": write_ipc(pa.ipc.new_file),
    "lz4.feather": write_ipc(pa.ipc.new_file, "lz4"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_rows_come_in_any_order_with_their_embedded_media(tmp_path, opened, name):
    WRITERS[name](pa.Table.from_pylist(ROWS), tmp_path / name)
    source = pickle.loads(pickle.dumps(opened(tmp_path / name)))
    assert len(source) == 7
    for row in (6, 0, 3, 2, 5):
        assert turns(source.read(row)) == [["user", ("image", bytes([row]) * 50), "Q"], ["assistant", str(row)]]
    assert source.locate(4) == (str(tmp_path / name), 5)
    copied = any(path.stat().st_size for path in (tmp_path / "cache").rglob("*.arrow"))
    assert copied == (name in ("a.parquet", "lz4.feather"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_table_is_refused(tmp_path, opened, name):
    path = tmp_path / name
    WRITERS[name](pa.Table.from_pylist(ROWS), path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match=f"{name} is cut short"):
        opened(path)


def test_shuffled_parquet_reading_decodes_no_row_group(tmp_path, opened, monkeypatch):
    pq.write_table(pa.Table.from_pylist(numbered(0, 9000)), tmp_path / "a.parquet")
    opened(tmp_path / "a.parquet")
    monkeypatch.setattr(pq, "ParquetFile", None)
    source, before = opened(tmp_path / "a.parquet"), pa.total_allocated_bytes()
    assert [source.read(row).messages[1].parts[0] for row in (8999, 5, 8192)] == ["8999", "5", "8192"]
    assert pa.total_allocated_bytes() <= before


def test_a_tables_rows_equal_the_same_rows_in_json(tmp_path, opened):
    def calling(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [calling({"x": 1}), calling({"y": "z"}), chat(image="a.jpg"), {"text": "plain"}]
    columns = {name: [row.get(name) for row in rows] for name in ("messages", "image", "text")}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    table, lines = opened(tmp_path / "a.parquet"), opened(write_jsonl(tmp_path / "a.jsonl", rows))
    assert list(table.stream(0, 1)) == list(lines.stream(0, 1))


def test_the_row_size_limit_is_per_row(tmp_path, opened):
    pq.write_table(pa.table({"text": ["x" * 5000, "short"]}), tmp_path / "a.parquet")
    source = opened(tmp_path / "a.parquet", limits=Limits(max_row_bytes=1000))
    assert turns(source.read(1)) == [["assistant", "short"]]
    with pytest.raises(BadSampleError, match="max_row_bytes"):
        source.read(0)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def test_a_saved_dataset_is_read_by_split(tmp_path, opened, datasets):
    splits = {"train": datasets.Dataset.from_list(numbered(0, 4)), "test": datasets.Dataset.from_list(numbered(4, 6))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: {"more": 1})  # leaves a cache file there
    assert answers(opened(tmp_path / "saved")) == ["0", "1", "2", "3"]
    assert answers(opened(tmp_path / "saved", split="test")) == answers(opened(tmp_path / "saved/test")) == ["4", "5"]
    assert answers(opened(dataset=datasets.DatasetDict(splits), split="test")) == ["4", "5"]
    with pytest.raises(ConfigError, match=r"no split 'dev'.*\['test', 'train'\]"):
        opened(tmp_path / "saved", split="dev")


def test_a_dataset_object_keeps_its_selection_and_leaves_images_undecoded(opened, datasets):
    images = [Image.new("RGB", (n, 2)) for n in (1, 2, 3)]
    dataset = datasets.Dataset.from_dict({"image": images, "caption": ["1", "2", "3"]}).select([2, 0])
    source = opened(dataset=dataset)
    assert (answers(source), source.key) == (["3", "1"], None)
    assert Image.open(io.BytesIO(source.read(0).media[0].source)).size == (3, 2)
    shouting = dataset.with_transform(lambda rows: rows | {"caption": [f"{text}!" for text in rows["caption"]]})
    assert answers(opened(dataset=shouting)) == ["3!", "1!"]
    streamed = opened(dataset=dataset.to_iterable_dataset())
    assert [row.media for _, row in streamed.stream(1, 2)] == [source.read(1).media]


def test_mixed_types_that_datasets_stores_as_json_come_back(tmp_path, opened, datasets):
    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no JSON columns")
    rows = [chat([{"type": "text", "text": "Q"}], '"quoted"'), chat("Q", "plain")]
    features = datasets.Features(messages=[{"role": datasets.Value("string"), "content": datasets.Json()}])
    stored = [{"messages": [m | {"content": json.dumps(m["content"])} for m in row["messages"]]} for row in rows]
    datasets.Dataset.from_list(stored, features=features).to_parquet(tmp_path / "a.parquet")
    assert [turns(row) for _, row in opened(tmp_path / "a.parquet").stream(0, 1)] == [
        [["user", "Q"], ["assistant", answer]] for answer in ('"quoted"', "plain")
    ]


def test_a_dataset_is_loaded_by_name(tmp_path, opened, datasets):
    write_jsonl(tmp_path / "repo/train.jsonl", numbered(0, 4))
    write_jsonl(tmp_path / "repo/test.jsonl", numbered(4, 6))
    sources = [opened(hub=str(tmp_path / "repo"), split=split) for split in (None, "test", "train[2:]")]
    assert [answers(source) for source in sources] == [["0", "1", "2", "3"], ["4", "5"], ["2", "3"]]
    assert len({source.key for source in sources} - {None}) == 3
    with pytest.raises(DataError, match="dev"):
        opened(hub=str(tmp_path / "repo"), split="dev")


def test_a_missing_extra_says_what_to_install(opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match=r"mm-datamodule\[datasets\]"):
        opened(hub="some/name")


@pytest.mark.parametrize("name", WRITERS)
def test_dictionaries_and_empty_batches_are_read_in_any_order(tmp_path, opened, name):
    texts = pa.array(list("abcabba")).dictionary_encode()
    WRITERS[name](pa.table({"text": pa.chunked_array([texts[:4], texts[:0], texts[4:]])}), tmp_path / name)
    source = opened(tmp_path / name)
    assert [source.read(row).messages[0].parts[0] for row in (6, 2, 4, 0)] == list("acba")


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_file_of_many_batches_keeps_few_of_them_in_memory(tmp_path, opened, new):
    with new(str(tmp_path / "a.arrow"), schema := pa.schema([("text", pa.string())])) as writer:
        for number in range(3000):
            writer.write_batch(pa.record_batch([[str(number)] * (number % 3)], schema=schema))
    tracemalloc.start()
    source = opened(tmp_path / "a.arrow")
    texts = [source.read(row).messages[0].parts[0] for row in (2999, 0, 1, 2, 1500)]
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert texts == ["2999", "1", "2", "2", "1501"]
    assert kept < 150_000  # the Python objects of 3,000 batches take twice that


def test_a_rare_column_is_searched_for_only_once(tmp_path, opened, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(0, 301), chat(picture="a.jpg")])
    opened(path, columns={"image": "picture"})
    with pytest.raises(ConfigError, match="no row has the column 'photo'"):
        opened(path, columns={"image": "photo"})
    monkeypatch.setattr(JsonRows, "read", lambda *_: pytest.fail("a row was read"))
    assert len(opened(path, columns={"image": "picture"})) == 302
