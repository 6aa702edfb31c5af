"""Encode loose files: decide what each one needs, and record what became of it."""

from __future__ import annotations

import errno
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from ..encoder import VisionEncoder
from ..media.formats import NotMediaError, identify, is_named_like_media, open_regular_file
from ..media.picture_files import is_animation, open_picture, page_positions
from ..output import EncoderOutput
from .decoders import Decoders
from .folder import REMEDY, OutputFolder
from .inputs import Input
from .pipeline import Decoded, encode_all
from .provenance import InputFile, Provenance, has_current_rules
from .reports import Reports

_READ_ATTEMPTS = 3  # for an input that changes while it is read
# These errors would fail every later write too, so they stop the job. Others fail one file.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class Written(NamedTuple):
    replaced: bool


class Reused(NamedTuple):
    has_current_rules: bool


class _LacksPicturesError(ValueError):
    """The input's result is incomplete. It is still that input's result, so it stays in place."""


Outcome = Written | Reused | Exception


class Job:
    def __init__(self, provenance: Provenance, decoders: Decoders, folder: OutputFolder) -> None:
        self._provenance, self._decoders, self._folder = provenance, decoders, folder

    def run(self, encoder: VisionEncoder, inputs: Iterable[Input], reports: Reports) -> None:
        outcomes: Generator[tuple[Input, Outcome]] = encode_all(encoder, inputs, self._read)
        with closing(outcomes):
            for item, outcome in outcomes:
                if isinstance(outcome, Written):
                    reports.encoded(item.name, outcome.replaced)
                elif isinstance(outcome, Reused):
                    reports.reused(outcome.has_current_rules)
                else:
                    self._record_failure(item, outcome, reports)

    def _read(self, item: Input, stop: Event) -> Decoded[Outcome] | Outcome:
        try:
            if item.problem:
                raise OSError(item.problem)
            for _ in range(_READ_ATTEMPTS):
                with open_regular_file(item.path) as file:
                    source = InputFile(item.path, file)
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
        except ChildProcessError:
            raise  # not this file's fault, and every later one would fail too
        except Exception as error:
            return _without_frames(error)

    def _reuse_or_decode(
        self, item: Input, source: InputFile, stop: Event
    ) -> Decoded[Outcome] | Reused:
        identify(source.file)  # a file that is not media is neither hashed nor a conflict
        stored = self._folder.stored(item.name)
        if self._keep_if_current(item, source, stored):
            if not has_current_rules(stored) and _has_lost_pictures(source, stored):
                reason = f"its result holds only the first picture in the file; {REMEDY}"
                raise _LacksPicturesError(reason)
            return Reused(has_current_rules(stored))
        self._folder.check_replaceable(item, lambda: source.sha256)
        described = source.metadata()
        content = source.file if source.content is None else source.content
        prepared = self._decoders.decode(item.path, content, stop)
        metadata = self._provenance.metadata(str(prepared[0].origin.kind)) | described
        return Decoded(prepared, partial(self._write, item, metadata, bool(stored)))

    def _keep_if_current(self, item: Input, source: InputFile, stored: dict[str, str]) -> bool:
        """A file that was copied or touched is hashed once, then recorded as the source."""
        is_unwanted = self._folder.overwrite and not has_current_rules(stored)
        if is_unwanted or self._provenance.difference(stored):
            return False
        if source.is_untouched_source_of(stored):
            return self._folder.keep(item.name, stored, {})
        is_copy = stored.get("source_sha256") == source.sha256 and not source.has_changed()
        return is_copy and self._folder.keep(item.name, stored, source.metadata())

    def _write(
        self, item: Input, metadata: dict[str, str], replaces: bool, output: EncoderOutput
    ) -> Outcome:
        try:
            self._folder.write(item, output, metadata)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
                raise OSError(
                    f"cannot write to {self._folder.root} ({error.strerror}); "
                    "once that is mended, the same command finishes the rest"
                ) from None
            return _without_frames(error)
        return Written(replaces)

    def _record_failure(self, item: Input, error: Exception, reports: Reports) -> None:
        is_outdated = not isinstance(error, _LacksPicturesError)
        had_output = is_outdated and self._folder.mark_stale(item.name, item.path)
        was_expected = had_output or item.is_explicit or is_named_like_media(item.path)
        if isinstance(error, NotMediaError) and not was_expected:
            reports.skipped(item.path, error)
        else:
            reports.failed(item.path, error)


def _has_lost_pictures(source: InputFile, stored: dict[str, str]) -> bool:
    """Without `image_rules`, a result holds the first picture of its file, whatever that is."""
    if stored["kind"] != "image":
        return False
    if identify(source.file).name != "TIFF":
        return is_animation(source.file)
    first: Any = open_picture(source.file)
    return page_positions(source.file) != [first.tag_v2.offset]


def _without_frames(error: Exception) -> Exception:
    """The tracebacks of an error and of its context may keep a whole file in memory."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
