"""Which files of a model's folder are read."""

import json

import pytest

from drawbar.train.weight_files import weight_files
from tests.train.support import written

SINGLE, SHARDS = "model.safetensors", ["model-1.safetensors", "model-2.safetensors"]


@pytest.mark.parametrize(
    ("present", "indexed", "read", "warns"),
    [
        (SHARDS, SHARDS, SHARDS, False),
        ([SINGLE, *SHARDS], SHARDS, [SINGLE], True),
        ([SINGLE], SHARDS, [SINGLE], True),
        ([SINGLE, SHARDS[0]], [SINGLE, SHARDS[0]], [SHARDS[0], SINGLE], False),
    ],
)
def test_a_single_file_wins_over_an_index_that_omits_it(tmp_path, caplog, present, indexed, read, warns):
    for name in present:
        (tmp_path / name).touch()
    written(tmp_path / f"{SINGLE}.index.json", json.dumps({"weight_map": dict(enumerate(indexed))}))
    assert [path.name for path in weight_files(tmp_path)] == read
    assert ("the shards are not used" in caplog.text) == warns
