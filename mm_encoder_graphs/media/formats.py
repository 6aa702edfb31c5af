"""Tell pictures, videos and other files apart by their first bytes, never by their names.

Only the formats listed here reach a decoder. Pillow and FFmpeg know many more, among them some
that run a program (EPS) or open other files and addresses (playlists).
"""

from __future__ import annotations

import base64
import io
import os
import re
import stat
from typing import BinaryIO, Literal, NamedTuple

_BOX = rb".{4}ftyp"
_IMAGES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF.{4}WEBP",
    "Canon CR2": rb"II\*\0.{4}CR",  # a TIFF whose pages are previews
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "PPM": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    "PDF": rb"(\xef\xbb\xbf)?\s*%PDF-",
    # These share MP4's container, where FFmpeg would find one tile or a thumbnail.
    "AVIF": _BOX + rb"(avi[fs]|m[is]f1(.{4}){1,4}avif)",
    "HEIF": _BOX + rb"(he[iv][cxms]|m[is]f1)",
    "Canon CR3": _BOX + rb"crx ",
}
_VIDEOS = {  # by the name of FFmpeg's demuxer
    "mov": rb"\0.{3}(ftyp|free|skip|wide)|.{4}(moov|mdat)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF.{4}AVI ",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS\0",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"(?=.*\0)((G.{187}){3}|(.{4}G.{187}){3})",
}
HEAD_BYTES = 1024
LFS_POINTER = b"version https://git-lfs"
LFS_REFUSAL = "a Git LFS pointer, not the file itself; run `git lfs pull`"
HDR_TRANSFERS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
_BASE64 = re.compile(rb"(?:data:[^,]*,)?((?:[\w+/-]{4}){8,})")
_MEDIA_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|hei[cf]|jp2|jxl|p[bgp]m|pdf"
    r"|mp4|m4v|mov|3gp|mkv|webm|avi|flv|ogv|wmv|mpe?g|m2ts)",
    re.I,
)


class NotMediaError(ValueError):
    """A file holds no picture and no video, as opposed to a damaged one."""


class Format(NamedTuple):
    kind: Literal["image", "video"]
    name: str


_SIGNATURES = [
    *((re.compile(start, re.S), Format("image", name)) for name, start in _IMAGES.items()),
    *((re.compile(start, re.S), Format("video", name)) for name, start in _VIDEOS.items()),
]


def open_regular_file(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Open only regular files, since opening a pipe or reading a device may never return."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise NotMediaError("not a regular file")
    return open(path, "rb")


def identify(file: BinaryIO) -> Format:
    """The format that the file's first bytes show. The file is left at its start."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    file.seek(0)
    for signature, found in _SIGNATURES:
        if signature.match(head):
            return found
    refuse_base64(head)
    if head.startswith(LFS_POINTER):
        raise NotMediaError(LFS_REFUSAL)
    if head.startswith(b"PAR1"):
        raise NotMediaError("a Parquet file, which `encode` reads if it is named *.parquet")
    raise NotMediaError("not a supported image or video format" if head else "the file is empty")


def refuse_base64(head: bytes) -> None:
    """Raise if `head` is the start of a base64-encoded image or video."""
    if text := _BASE64.match(head.replace(b"\r", b"").replace(b"\n", b"")):
        decoded = base64.urlsafe_b64decode(text[1])
        if any(signature.match(decoded) for signature, _ in _SIGNATURES):
            raise NotMediaError(
                "this is base64 text; decode it, or pass a str that starts with 'data:;base64,'"
            )


def is_named_like_media(path: str) -> bool:
    """Whether the path has a media suffix. With other content, such a file counts as damaged."""
    name = os.path.basename(path)
    # macOS stores a file's attributes beside it, under its name with the prefix "._".
    return not name.startswith("._") and bool(_MEDIA_SUFFIX.fullmatch(os.path.splitext(name)[1]))
