"""Encode shards. A shard's output is its own mark of completion, and names no local path."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from importlib.util import find_spec

from ..errors import JobError, first_line
from ..media.formats import NotMediaError
from ..media.shards import Row, parquet_rows, tar_rows
from .decoders import Decoders
from .folder import OutputFolder, Stored
from .inputs import Input
from .names import NEEDS_EXTRA, is_tar, printable
from .provenance import has_current_rules
from .reports import Reports
from .rows import ResultsWriter, RowEncoder, sha256_of
from .sources import InputFile, is_untouched, short_hash


class Shard:
    """Its `sha256` is that of its rows, so an edit to a caption or another column is no change."""

    def __init__(self, path: str, source: InputFile, column: str | None, keys: str | None) -> None:
        self._source, self._column, self._key_column = source, column, keys
        self._is_tar = is_tar(path)
        name = printable(path.partition("::")[0]).rpartition("/")[2]
        self.path = f"{name}#{short_hash(os.path.normpath(path), column, keys)}"
        self.stamp = source.stamp and short_hash(source.stamp)

    def rows(self) -> Iterator[Row]:
        """Every fault is a ValueError, so that none passes for the output folder's."""
        digest, file = hashlib.sha256(), self._source.file
        rows = parquet_rows(file, self._column, self._key_column)
        try:
            for row in tar_rows(file, self._column) if self._is_tar else rows:
                described = [row.key, not row.problem, *map(sha256_of, row.files)]
                digest.update(ascii(described).encode())
                yield row
        except Exception as error:
            if type(error) in (ValueError, NotMediaError):
                raise
            raise ValueError(f"the shard cannot be read ({first_line(error)})") from None
        if self._source.has_changed():
            raise ValueError("the shard changed while it was read")
        self.sha256 = digest.hexdigest()

    @cached_property
    def sha256(self) -> str:
        for _ in self.rows():
            pass
        return self.sha256


class ShardJob:
    def __init__(
        self, encoder: RowEncoder, decoders: Decoders, folder: OutputFolder, reports: Reports
    ) -> None:
        self._encoder, self._decoders = encoder, decoders
        self._folder, self._reports = folder, reports

    def run(self, inputs: Iterable[Input], column: str | None, key_column: str | None) -> None:
        for number, item in enumerate(inputs):
            shard = None
            try:
                if not find_spec("pyarrow"):
                    raise NotMediaError(NEEDS_EXTRA)
                with InputFile(item.path) as source:
                    shard = Shard(item.path, source, column, key_column)
                    self._reuse_or_encode(item, shard, number)
            except (JobError, RuntimeError):  # the latter is the device's
                raise
            except Exception as error:
                had_output = shard is not None and self._folder.mark_stale(item.name, shard.path)
                self._reports.left_out(item.path, error, had_output or item.is_explicit)

    def _reuse_or_encode(self, item: Input, shard: Shard, number: int) -> None:
        folder, reports = self._folder, self._reports
        found = folder.find(item.name)
        is_final = folder.is_wanted(stored := found.metadata) and "retry" not in stored
        is_same = is_final and is_untouched(stored, shard.path, shard.stamp)
        is_same = is_same or (is_final and stored["source_sha256"] == shard.sha256)
        if is_same and folder.keep(item.name, found, {}):
            rows, failed = int(stored["rows"]), int(stored["failed_rows"])
            reports.reused(has_current_rules(stored), rows - failed)
            reports.advance(rows, shards_done=number + 1)
        else:
            rows, failed = self._encode(item, shard, number, found)
            reports.encoded(item.name, bool(found.name), rows - failed)
        reports.counts["failed rows"] += failed

    def _encode(self, item: Input, shard: Shard, number: int, found: Stored) -> tuple[int, int]:
        """Returns the number of rows, and of those that failed."""

        def check(now: Stored) -> None:
            self._folder.check_replaceable(item, now, shard.path, lambda: shard.sha256)

        check(found)
        results, rows, failed = self._encoder.encode(shard.rows(), self._decoders.decode), 0, 0
        footer = self._encoder.metadata() | {"source": shard.path, "source_stamp": shard.stamp}
        with (
            closing(results),
            self._folder.writing(item.name, found, check) as file,
            closing(ResultsWriter(file)) as writer,
        ):
            for row, result, error, is_device_fault in results:
                writer.add(row.key, result, error)
                if error:
                    self._reports.show_failure(f"{item.path}, row {rows} ({row.key})", error)
                self._reports.advance(1, len(result or b""), number + row.progress)
                rows, failed = rows + 1, failed + bool(error)
                if is_device_fault:  # as when another program takes the GPU's memory for a while
                    footer["retry"] = "a row failed on the device"
            if failed == rows > 0:  # as when a decoder is not installed
                footer["retry"] = "every row failed"
            counts = {"rows": str(rows), "failed_rows": str(failed), "source_sha256": shard.sha256}
            writer.finish(footer | counts)
        return rows, failed
