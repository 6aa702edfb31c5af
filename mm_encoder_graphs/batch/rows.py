"""The results of a data set's rows, and their Parquet file.

People publish these, so neither a result nor an error holds a path of this machine.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, BinaryIO

from ..encoder import VisionEncoder
from ..errors import JobError, reason_of
from ..media.limits import MAX_CELL_BYTES
from ..media.prepared import Prepared
from ..media.shards import Row
from ..output import EncoderOutput
from .names import printable
from .pipeline import Decoded, encode_all
from .provenance import Provenance

_FOOTER_KEY = b"mm_encoder_graphs"
_ROW_GROUP_BYTES = 16 << 20
_FOLDERS = re.compile(r"""(?<![\w:/.])/(?:[^/:'"]*[^\s/:'"]/)+""")

Decode = Callable[[str, Any, Event], Iterable[Prepared]]


class RowEncoder:
    def __init__(self, encoder: VisionEncoder, provenance: Provenance) -> None:
        self.encoder, self._provenance = encoder, provenance
        model = provenance.metadata("shard")["model"]
        name = os.path.basename(os.path.normpath(model)) if os.path.isabs(model) else model
        self._public = {"model": name}

    def metadata(self) -> dict[str, str]:
        return self._provenance.metadata("shard") | self._public

    def encode(
        self, rows: Iterable[Row], decode: Decode
    ) -> Generator[tuple[Row, bytes | None, str | None, bool], None, None]:
        """Yield in order each row, its result, its error, and whether that is the device's."""
        read: Any = partial(self._read, decode)
        with closing(encode_all(self.encoder, rows, read, _size_of)) as outcomes:
            for row, outcome in outcomes:
                if isinstance(outcome, bytes):
                    yield row, outcome, None, False
                else:
                    reason = outcome if isinstance(outcome, str) else reason_of(outcome)
                    is_device_fault = not isinstance(outcome, str | ValueError)
                    yield row, None, _FOLDERS.sub("", printable(reason)), is_device_fault

    def _read(self, decode: Decode, row: Row, stop: Event) -> Decoded[bytes | str] | str:
        if row.problem or not row.files or any(file is None for file in row.files):
            return row.problem or "the cell is empty"
        try:
            prepared = [each for file in row.files for each in decode(str(row.key), file, stop)]
        except JobError:
            raise
        except Exception as error:
            return reason_of(error)
        return Decoded(prepared, partial(self._serialized, row))

    def _serialized(self, row: Row, output: EncoderOutput) -> bytes | str:
        sha256 = len(row.files) == 1 and sha256_of(row.files[0])
        source = {"source_sha256": sha256} if sha256 else {}
        try:
            result = self._provenance.serialized(output, source | self._public)
        except ValueError as error:
            return str(error)
        too_large = f"the result is over the limit of {MAX_CELL_BYTES:,} bytes for a row"
        return too_large if len(result) > MAX_CELL_BYTES else result


def sha256_of(file: object) -> str:
    return hashlib.sha256(file).hexdigest() if isinstance(file, bytes) else ""


def _size_of(row: Row) -> int:
    return sum(len(file) for file in row.files if isinstance(file, bytes))


class ResultsWriter:
    def __init__(self, file: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"key": pa.string(), "result": pa.binary(), "error": pa.string()})
        self._table = partial(pa.table, schema=schema)
        # Embeddings do not compress, and trying would make this one thread several times slower.
        options = {"compression": "none", "use_dictionary": False, "write_statistics": ["key"]}
        self._file = pq.ParquetWriter(file, schema, **options)
        self._rows, self._bytes = list[tuple[str | None, bytes | None, str | None]](), 0

    def add(self, key: str | None, result: bytes | None, error: str | None) -> None:
        self._rows.append((key, result, error))
        self._bytes += len(result or b"") + 256
        if self._bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def finish(self, footer: dict[str, str]) -> None:
        self._flush()
        self._file.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer)})

    def _flush(self) -> None:
        if self._rows:
            self._file.write_table(self._table([*zip(*self._rows, strict=True)]))
        self._rows, self._bytes = [], 0

    def close(self) -> None:
        self._file.close()


def read_footer(file: BinaryIO) -> dict[str, str]:
    """Raises ValueError if the file is not whole."""
    import pyarrow.parquet as pq

    return json.loads((pq.read_metadata(file).metadata or {}).get(_FOOTER_KEY, "{}"))
