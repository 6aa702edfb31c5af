"""Encode loose files: decide what each one needs, and record what became of it."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from ..encoder import VisionEncoder
from ..errors import JobError, without_frames
from ..media.formats import NotMediaError, identify, is_named_like_media
from ..media.picture_files import is_animation, open_picture, page_positions
from ..output import EncoderOutput
from .decoders import Decoders
from .folder import REMEDY, OutputFolder, Stored
from .inputs import Input
from .pipeline import Decoded, encode_all
from .provenance import Provenance, has_current_rules
from .reports import Reports
from .sources import InputFile, is_untouched, public_path

_READ_ATTEMPTS = 3  # for an input that changes while it is read


class Written(NamedTuple):
    replaced: bool
    nbytes: int


class Reused(NamedTuple):
    has_current_rules: bool


class _LacksPicturesError(ValueError):
    """The input's result is incomplete. It is still that input's result, so it stays in place."""


Outcome = Written | Reused | Exception


class FileJob:
    def __init__(
        self,
        encoder: VisionEncoder,
        provenance: Provenance,
        decoders: Decoders,
        folder: OutputFolder,
        reports: Reports,
    ) -> None:
        self._encoder, self._provenance, self._decoders = encoder, provenance, decoders
        self._folder, self._reports = folder, reports

    def run(self, inputs: Iterable[Input]) -> None:
        outcomes: Generator[tuple[Input, Outcome]] = encode_all(self._encoder, inputs, self._read)
        with closing(outcomes):
            for item, outcome in outcomes:
                if isinstance(outcome, Written):
                    self._reports.encoded(item.name, outcome.replaced)
                elif isinstance(outcome, Reused):
                    self._reports.reused(outcome.has_current_rules)
                else:
                    self._record_failure(item, outcome)
                self._reports.advance(1, getattr(outcome, "nbytes", 0))

    def _read(self, item: Input, stop: Event) -> Decoded[Outcome] | Outcome:
        try:
            if item.problem:
                raise OSError(item.problem)
            for _ in range(_READ_ATTEMPTS):
                with InputFile(item.path) as source:
                    try:
                        result = self._reuse_or_decode(item, source, stop)
                    except ValueError as error:
                        # A file that is not media, such as a growing log, is never retried.
                        if isinstance(error, NotMediaError) or not source.has_changed():
                            raise
                    else:
                        if not source.has_changed():
                            return result
            raise ValueError(f"the file changed while it was read, {_READ_ATTEMPTS} times in a row")
        except JobError:
            raise
        except Exception as error:
            return without_frames(error)

    def _reuse_or_decode(
        self, item: Input, source: InputFile, stop: Event
    ) -> Decoded[Outcome] | Reused:
        identify(source.file)  # a file that is not media is neither hashed nor a conflict
        found = self._folder.find(item.name)
        if self._folder.is_wanted(stored := found.metadata) and self._keep(item, source, found):
            if not has_current_rules(stored) and _has_lost_pictures(source, stored):
                reason = f"its result holds only the first picture in the file; {REMEDY}"
                raise _LacksPicturesError(reason)
            return Reused(has_current_rules(stored))
        self._folder.check_replaceable(item, found, source.path, source.sha256)
        described = source.metadata()
        prepared = self._decoders.decode(item.path, source.content(), stop)
        return Decoded(prepared, partial(self._write, item, found, source.path, described))

    def _keep(self, item: Input, source: InputFile, found: Stored) -> bool:
        """A file that was copied or touched is hashed once, then recorded as the source."""
        if is_untouched(found.metadata, source.path, source.stamp):
            return self._folder.keep(item.name, found, {})
        is_copy = found.metadata["source_sha256"] == source.sha256() and not source.has_changed()
        return is_copy and self._folder.keep(item.name, found, source.metadata())

    def _write(
        self, item: Input, found: Stored, path: str, source: dict[str, str], output: EncoderOutput
    ) -> Outcome:
        def check(now: Stored) -> None:
            self._folder.check_replaceable(item, now, path, lambda: source["source_sha256"])

        try:
            with self._folder.writing(item.name, found, check) as file:
                file.write(result := self._provenance.serialized(output, source))
        except JobError:
            raise
        except (OSError, ValueError) as error:
            return without_frames(error)
        return Written(bool(found.name), len(result))

    def _record_failure(self, item: Input, error: Exception) -> None:
        is_outdated = not isinstance(error, _LacksPicturesError)
        had_output = is_outdated and self._folder.mark_stale(item.name, public_path(item.path))
        was_expected = had_output or item.is_explicit or is_named_like_media(item.path)
        self._reports.left_out(item.path, error, was_expected)


def _has_lost_pictures(source: InputFile, stored: dict[str, str]) -> bool:
    """Without `image_rules`, a result holds the first picture of its file, whatever that is."""
    if stored["kind"] != "image":
        return False
    if identify(source.file).name != "TIFF":
        return is_animation(source.file)
    first: Any = open_picture(source.file)
    return page_positions(source.file) != [first.tag_v2.offset]
