import numpy as np
import pytest
from PIL import Image

from mm_datamodule.media.fingerprint import fingerprint
from mm_datamodule.types.budgets import Limits
from tests.media_files import noise

CONTENT = np.random.default_rng(0).bytes(1_000_000)


def changed_at(place):
    return CONTENT[:place] + bytes([CONTENT[place] ^ 1]) + CONTENT[place + 1 :]


@pytest.mark.parametrize("sampled", [False, True])
def test_a_file_and_its_bytes_agree_and_a_changed_byte_does_not(tmp_path, sampled):
    (tmp_path / "file").write_bytes(CONTENT)
    places = [0, 500_000, 999_999] + [200_000, 800_000] * (not sampled)
    sources = [str(tmp_path / "file"), CONTENT, CONTENT + b"\0", *map(changed_at, places)]
    found = [fingerprint(source, Limits(), sampled=sampled) for source in sources]
    assert found[0] == found[1] and len(set(found)) == len(sources) - 1


def test_pictures_frames_and_sounds_in_memory_are_told_apart_by_what_they_hold():
    def sources():
        one, other = (Image.fromarray(noise(8, 6, seed)) for seed in (0, 1))
        turned = one.copy()
        turned.getexif()[0x0112] = 3
        sounds = [{"array": [0.0, level], "sampling_rate": rate} for level in (0.1, 0.2) for rate in (8000, 16000)]
        return [one, other, turned, (one, other), (other, one), *sounds]

    found, again = ([fingerprint(source, Limits()) for source in sources()] for _ in range(2))
    assert found == again and len(set(found)) == len(found)
