from typing import BinaryIO

import pyarrow as pa

from aggregator.metrics.definition import Context


def write(table: pa.Table, stream: BinaryIO, context: Context) -> str | None:
    raise NotImplementedError
