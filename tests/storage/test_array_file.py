import os

import numpy as np
import pytest

from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter, DamagedFileError, write_arrays
from mm_datamodule.storage.cache_file import CacheFile

RECORD = np.dtype([("a", "<i8"), ("b", "u1", (3,)), ("c", [("d", "<f4")])])


def written(tmp_path, write):
    return CacheFile(tmp_path / "a.arrays", "a").write(write)


def test_appended_and_mapped_arrays_come_back_with_their_notes(tmp_path):
    records, pairs = np.zeros(7, RECORD), np.arange(60_000, dtype=np.int32).reshape(-1, 2)
    records["a"], records["b"], records["c"]["d"] = range(7), [1, 2, 3], 0.5

    def write(file):
        shapes = {"pairs": (np.int32, pairs.shape), "records": (RECORD, 7), "none": (bool, (0, 2)), "last": ("i2", 3)}
        writer = ArrayWriter(file, shapes)
        writer.append("pairs", pairs[:11])
        writer.mapped("last")[1] = 9
        writer.append("records", records)
        writer.append("pairs", np.asfortranarray(pairs[11:]))
        writer.finish({"sum": 2**64 - 1})

    stored = ArrayFile(written(tmp_path, write))
    stored.check_all()
    assert stored.notes == {"sum": 2**64 - 1}
    assert (stored.arrays["records"].dtype, stored.arrays["none"].shape) == (RECORD, (0, 2))
    assert np.array_equal(stored.arrays["records"], records)
    assert np.array_equal(stored.checked("pairs"), pairs)
    assert stored.checked("last", 1).tolist() == [9, 0]
    assert not stored.arrays["pairs"].flags.writeable


def test_an_array_must_be_filled_exactly(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        writer = ArrayWriter(file, {"a": (np.int32, 3)})
        for wrong in (np.zeros(4, np.int32), np.zeros(1, np.int64)):
            with pytest.raises(ValueError, match="does not fit"):
                writer.append("a", wrong)
        with pytest.raises(ValueError, match="not full"):
            writer.finish()


def test_any_changed_byte_and_any_cut_is_found(tmp_path):
    content = written(tmp_path, lambda file: write_arrays(file, {"a": np.arange(5)}, "notes")).read_bytes()
    for place in range(len(content)):
        for damaged in (content[:place], content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]):
            (path := tmp_path / "damaged").unlink(missing_ok=True)
            path.write_bytes(damaged)
            with pytest.raises(DamagedFileError):
                ArrayFile(path).checked("a")


def test_open_files_hold_no_descriptors(tmp_path):
    path, before = written(tmp_path, lambda file: write_arrays(file, {"a": np.arange(5)})), len(os.listdir("/dev/fd"))
    files = [ArrayFile(path) for _ in range(50)]
    assert len(os.listdir("/dev/fd")) < before + 10
    assert sum(file.arrays["a"][4] for file in files) == 200
