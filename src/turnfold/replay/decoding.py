"""From a file as people save it to its text. Every command that takes a file reads it here."""

import gzip
import io
import json
import os
import sys
import zlib
from dataclasses import dataclass

from turnfold.errors import InvalidInput

_UNPACK = "Unpack it first; only gzip is read as it is."
_NOT_TEXT = {
    b"PK\x03\x04": f"is a zip archive. {_UNPACK}",
    b"BZh": f"is packed with bzip2. {_UNPACK}",
    b"\xfd7zXZ": f"is packed with xz. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"is packed with zstd. {_UNPACK}",
    b"%PDF-": "is a PDF. Extract its text first.",
    b"SQLite format 3\0": "is a database. If it is a store, use: turnfold export NAME --store FILE",
}


@dataclass(frozen=True, slots=True)
class File:
    name: str
    text: str

    def error(self, offset: int, problem: str) -> InvalidInput:
        line = self.text.count("\n", 0, offset) + 1
        return InvalidInput(f"{self.name}, line {line}: {problem}")


def read_file(path: str | os.PathLike[str], limit: int) -> File:
    """`limit` is in bytes, once the file is unpacked. "-" is standard input."""
    name = os.fspath(path)
    try:
        if name == "-":
            data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
            return decode_file(data, "standard input", limit)
        with open(os.path.expanduser(name), "rb") as file:  # noqa: PTH111, PTH123 (Path's raises)
            _check_size(os.fstat(file.fileno()).st_size, name, limit)
            return decode_file(file.read(limit + 1), name, limit)
    except OSError as error:
        raise InvalidInput(f"{name} cannot be read: {error.strerror}.") from error


def decode_file(data: bytes, name: str, limit: int) -> File:
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput(f"{name} is a damaged or incomplete gzip file: {error}.") from error
    _check_size(len(data), name, limit)
    for magic, problem in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidInput(f"{name} {problem}")
    text = _text(data, name)
    # JSON allows a carriage return only between values, so this changes none of them.
    return File(name, text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n"))


def _check_size(size: int, name: str, limit: int) -> None:
    if size > limit:
        raise InvalidInput(f"{name} is over the limit of {limit:,} bytes. Split it.")


def _text(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)  # by its byte-order mark, or where its zeros fall
    try:
        return data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        label = encoding.removesuffix("-sig").upper()
        problem = f"byte 0x{error.object[error.start]:02x} is not {label}. Save it as UTF-8."
        if error.reason in ("unexpected end of data", "truncated data"):
            problem = (
                f"the file ends in the middle of a character. It was cut short, or is not {label}."
            )
        raise File(name, before).error(len(before), problem) from error
