import pickle
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from mm_datamodule.errors import BadSampleError, MediaError
from mm_datamodule.index.fitting import LengthRules, RowStatus, fit_rows
from mm_datamodule.index.numbers import MeasuredRow, RowIndex
from mm_datamodule.index.prefix_hashes import SampleHashes
from mm_datamodule.index.stored import Outline, StoredIndex
from mm_datamodule.storage.array_file import ArrayFile, DamagedFileError
from mm_datamodule.types.layout import Layout

ROWS = 120


def random_rows(pairs=False, count=ROWS):
    """Bad, unreadable and filtered rows among rows of several samples, with spans and marks."""
    rng, rows = random.Random(0), []
    for number in range(count):
        if (draw := rng.random()) < 0.2:
            rows.append(MeasuredRow(number, rng.choice([BadSampleError, MediaError])(f"é\ud800 {draw}")))
        elif draw > 0.3:
            layouts, marks = [], []
            for part in range(2 if pairs else rng.randint(1, 3)):
                length, depths = rng.randint(20, 60), sorted(rng.sample(range(1, 9), rng.randint(0, 2)))
                labels = ((10, 12), (15, length))[: rng.randint(1, 2)]
                layouts.append(Layout(length, labels, ((2, rng.randint(3, 9), "audio"),) * rng.randint(0, 1)))
                digests = np.array([rng.getrandbits(64) for _ in depths], np.uint64)
                marks.append(SampleHashes(9, depths, depths, digests, part * rng.randint(9, 19) if pairs else None))
            rows.append(MeasuredRow(number, layouts, marks))
    return rows


def index_of(rows):
    return RowIndex.from_rows(rows, has_video=False)


def listed(index):
    return {name: array.tolist() for name, array in index.arrays.items()}


def stored(path, parts):
    with path.open("wb") as file:
        Outline(parts).write(file, parts)
    return StoredIndex.open(ArrayFile(path))


@pytest.mark.parametrize("pairs", [False, True])
def test_an_index_is_the_same_however_it_was_cut_and_joined(tmp_path, pairs):
    rows = random_rows(pairs)
    whole = index_of(rows)
    interleaved = RowIndex.join([index_of(rows[start::5][::-1]) for start in (3, 0, 4, 1, 2)])
    on_disk = stored(tmp_path / "a", [index_of(part) for part in (rows[:1], [], rows[1:50], rows[50:])])
    for other in (interleaved, on_disk):
        assert listed(other) == listed(whole)
        assert dict(other.causes) == {row: str(error) for row, error, *_ in rows if isinstance(error, Exception)}
        assert other.digests == whole.digests


@pytest.mark.parametrize("pairs", [False, True])
def test_a_block_equals_the_index_of_its_rows_alone(tmp_path, pairs):
    rows, rules = random_rows(pairs), LengthRules(max_length=40, overlong="truncate")
    index = stored(tmp_path / "a", [index_of(rows)])
    statuses = fit_rows(index, ROWS, rules).statuses
    assert {RowStatus.WHOLE, RowStatus.CUT, RowStatus.FILTERED, RowStatus.BAD} <= set(statuses)
    for start, stop in [(0, ROWS), (ROWS, ROWS), *((at, min(at + at % 7, ROWS)) for at in range(ROWS))]:
        alone = index_of([row._replace(number=row.number - start) for row in rows if start <= row.number < stop])
        block = index.block(start, stop)
        assert listed(block) == listed(alone)
        assert fit_rows(block, stop - start, rules).statuses.tolist() == statuses[start:stop].tolist()


def test_the_digest_follows_every_number_and_the_bad_rows_but_not_their_causes():
    rows = random_rows(pairs=True)
    index, digests = index_of(rows), []
    for name in ("samples", "label_spans", "media_spans", "prefix_hashes", "alike"):
        for place in range(1, 6):
            changed = getattr(index, name).copy()
            changed.reshape(-1)[-place] += 1
            digests.append(replace(index, **{name: changed}).digest)
    bad = [index_of([*rows, MeasuredRow(ROWS, MediaError(path))]).digest for path in ("/here/a.png", "/there/a.png")]
    assert len({index.digest, *digests, *bad}) == len(digests) + 2


def test_a_stored_index_is_neither_copied_nor_read_whole_and_a_damaged_block_is_loud(tmp_path):
    rows, path = np.arange(500_000, dtype=np.int32), tmp_path / "a"
    samples = np.stack([rows, rows % 50 + 10, rows * 0], 1)
    stored(path, [replace(index_of([]), samples=samples)])
    with path.open("r+b") as file:
        file.seek(12 * 300_000 + 4)
        file.write(b"\7")
    tracemalloc.start()
    index = pickle.loads(sent := pickle.dumps(StoredIndex.open(ArrayFile(path))))
    assert index.block(100_000, 100_010).samples[:, 1].tolist() == list(range(10, 20))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(sent) < 1000
    assert peak < 100_000
    with pytest.raises(DamagedFileError, match="Delete it"):
        index.block(299_990, 300_010)
