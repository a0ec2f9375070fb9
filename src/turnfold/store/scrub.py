"""Leaving no trace of deleted rows in a SQLite store's files.

SQLite overwrites a row that it deletes. But whenever it moved that row between pages, it may have
left a copy in the unused middle of the old page, and no SQL reaches that. Rewriting the file would,
but shuts out writers for a time that grows with the store. So we zero those gaps ourselves:

1. Read the whole file, with no lock, and note the pages whose gaps are not blank.
2. Take the write lock, and have the write-ahead log copied into the file. Now nobody can change the
   file. Read the noted pages again, with those that the log had, and zero their gaps. No reader
   looks at a gap, and a crash half way leaves a sound file.
3. Commit, which makes other connections drop their cached pages, and empty the log.

The file's `user_version` says whether this is still owed, so that it outlasts a crash.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

from turnfold.errors import StoreError
from turnfold.store import files
from turnfold.store.connections import Link
from turnfold.store.database import Database
from turnfold.store.sqlite import File

_CLEAN, _OWED, _ALMOST = 0, 1, 2
_LOCKED_SECONDS = 0.5

# These are from https://sqlite.org/fileformat2.html.
_HEADER_SIZES = {0x02: 12, 0x05: 12, 0x0A: 8, 0x0D: 8}
"""By the first byte of a page of a table or an index."""
_MOST_PAGES = 2**25
"""Any other page starts with a page's number, whose first byte is below 2 up to here."""
_LOCK_PAGE_OFFSET = 2**30
_LOG_HEADER, _FRAME_HEADER = 32, 24
_CHUNK = 2**20


def owe(database: Database) -> None:
    """Call it in the transaction that deletes."""
    database.link.erasing = True
    if isinstance(database.driver, File):
        database.link.execute(f"PRAGMA user_version = {_OWED}")


def scrub(database: Database, seconds: float) -> None:
    """Do what is owed. It waits for long reads to end, and raises `StoreError` after `seconds`."""
    driver, deadline = database.driver, time.monotonic() + seconds
    if not isinstance(driver, File):
        return
    with database.session():
        if _pragma(database.link, "user_version") == _CLEAN:
            return
    try:
        # The session keeps the process from forking while our own connections are open.
        with (
            database.session(),
            closing(Link(driver)) as reader,
            closing(Link(driver)) as writer,
            driver.raw_lock,
            files.locked(Path(driver.place).parent),  # two processes would wait for each other
        ):
            if _pragma(reader, "user_version") == _CLEAN:  # another has done it meanwhile
                return
            _empty_log(database, reader, deadline)
            while not _zero_gaps(database, driver.raw(), reader, writer):
                _empty_log(database, reader, deadline)
            _empty_log(database, reader, deadline + _LOCKED_SECONDS)
            with database.session(write=True):
                if _pragma(database.link, "user_version") == _ALMOST:  # else more was deleted since
                    database.link.execute(f"PRAGMA user_version = {_CLEAN}")
    except OSError as error:
        raise StoreError(f"{driver.place} cannot be written: {error.strerror}.") from error


def compact(database: Database) -> None:
    """Give free pages back to the disk, if they are many and there is room to rewrite the file."""
    if isinstance(driver := database.driver, File):
        with database.session(), suppress(StoreError):
            link = database.link
            pages, free = _pragma(link, "page_count"), _pragma(link, "freelist_count")
            used = (pages - free) * _pragma(link, "page_size")
            if free > pages // 10 and driver.free_bytes() > 2 * used + _CHUNK:
                try:
                    link.execute("VACUUM")
                finally:
                    make_room(database)


def make_room(database: Database) -> None:
    """Give the disk back what the write-ahead log takes, if that can be done at once."""
    if isinstance(database.driver, File):
        with database.session(), suppress(StoreError):
            _empty_log(database, database.link, deadline=0)


def _zero_gaps(database: Database, file: FileIO, reader: Link, writer: Link) -> bool:
    """False if a reader kept the log from being copied."""
    if _pragma(reader, "auto_vacuum") or _pragma(reader, "page_count") >= _MOST_PAGES:
        writer.execute(f"PRAGMA user_version = {_ALMOST}")
        writer.execute("VACUUM")  # pages cannot be told apart by their first bytes
        return True
    size = _pragma(reader, "page_size")
    reader.execute("BEGIN")  # while this read lasts, the log keeps all that is written
    _pragma(reader, "user_version")
    pages = {start for start, page in _pages(file, size) if _gap(page)}
    with database.turn_to_write(), writer.transaction():
        pages |= _pages_in_log(Path(f"{database.place}-wal"), size)
        reader.execute("COMMIT")
        if not _checkpoint(reader, "PASSIVE", time.monotonic() + _LOCKED_SECONDS):
            return False
        for start in sorted(pages):
            file.seek(start)
            if gap := _gap(file.read(size)):
                file.seek(start + gap.start)
                file.write(bytes(len(gap)))
        os.fsync(file.fileno())
        writer.execute(f"PRAGMA user_version = {_ALMOST}")
        return True


def _pages(file: FileIO, size: int) -> Iterator[tuple[int, bytes]]:
    """Each page of a table or an index, with its offset."""
    for chunk in range(0, os.fstat(file.fileno()).st_size, _CHUNK):
        start = chunk + size if chunk == _LOCK_PAGE_OFFSET else chunk  # Windows forbids that page
        file.seek(start)
        data = file.read(chunk + _CHUNK - start)
        for at in range(0, len(data), size):
            if data[at] in _HEADER_SIZES:
                yield start + at, data[at : at + size]


def _gap(page: bytes) -> range:
    """The space between a page's list of cells and the cells themselves, unless it is blank."""
    if not page or page[0] not in _HEADER_SIZES:
        return range(0)
    header, cells = _HEADER_SIZES[page[0]], int.from_bytes(page[3:5])
    start, end = header + 2 * cells, int.from_bytes(page[5:7]) or len(page)
    if not start < end <= len(page) or page[start:end] == bytes(end - start):
        return range(0)
    # A damaged header could pass cells off as the gap, and they may yet be recovered.
    first_cell = min(struct.unpack_from(f">{cells}H", page, header), default=end)
    return range(start, min(end, first_cell))


def _pages_in_log(log: Path, size: int) -> set[int]:
    starts = set()
    with suppress(FileNotFoundError), log.open("rb", buffering=0) as frames:
        for frame in range(_LOG_HEADER, log.stat().st_size, _FRAME_HEADER + size):
            frames.seek(frame)
            starts.add(max(0, int.from_bytes(frames.read(4)) - 1) * size)
    return starts


def _empty_log(database: Database, link: Link, deadline: float) -> None:
    while True:
        with database.turn_to_write():
            if _checkpoint(link, "TRUNCATE", deadline=0):
                return
        if time.monotonic() > deadline:
            raise StoreError(
                f"Another program is in the middle of a long read of {database.place}."
            )
        time.sleep(0.1)


def _checkpoint(link: Link, mode: str, deadline: float) -> bool:
    """Whether all of the log has been copied into the file."""
    while True:
        ((busy, frames, copied),) = link.execute(f"PRAGMA wal_checkpoint({mode})")
        if not busy and frames == copied:
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)


def _pragma(link: Link, name: str) -> int:
    return int(link.execute(f"PRAGMA {name}")[0][0])
