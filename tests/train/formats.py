"""Writes files whose formats need libraries that the GPU tests can do without."""

import json

import pyarrow
import pyarrow.parquet

from tests.train.support import written


def stored(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    return written(path, "".join(json.dumps(row) + "\n" for row in rows))
