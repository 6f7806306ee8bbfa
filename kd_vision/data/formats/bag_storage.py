"""Reads the raw messages of bag files: MCAP, SQLite and ROS 1.

No message definition is parsed, so a topic that is not requested cannot make a bag unreadable.
"""

import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Channel(NamedTuple):
    topic: str
    message_type: str  # as in `sensor_msgs/msg/Image`
    encoding: str  # `cdr` or `ros1`


class Storage(Protocol):
    message_counts: Counter[Channel]
    duration_seconds: float

    def iter_messages(self, channel: Channel) -> Iterator[bytes]: ...


class _McapStorage:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        from mcap.reader import make_reader

        self._reader = make_reader(stack.enter_context(path.open("rb")))
        self.message_counts = Counter[Channel]()
        summary = self._reader.get_summary()
        self._is_indexed = bool(summary and summary.chunk_indexes)
        statistics = summary and summary.statistics
        if summary and statistics and summary.schemas and statistics.channel_message_counts:
            for channel_id, count in statistics.channel_message_counts.items():
                record = summary.channels[channel_id]
                channel = self._to_channel(summary.schemas.get(record.schema_id), record)
                self.message_counts[channel] += count
            times = [statistics.message_start_time, statistics.message_end_time]
        else:  # the summary is optional
            times = []
            for schema, record, message in self._reader.iter_messages(log_time_order=False):
                self.message_counts[self._to_channel(schema, record)] += 1
                times.append(message.log_time)
        self.duration_seconds = (max(times, default=0) - min(times, default=0)) / 1e9

    @staticmethod
    def _to_channel(schema: Any, record: Any) -> Channel:
        name = schema.name if schema else ""
        message_type = name.replace("/", "/msg/") if name.count("/") == 1 else name
        return Channel(record.topic, message_type, record.message_encoding)

    def iter_messages(self, channel: Channel) -> Iterator[bytes]:
        # Without an index, sorting by time would load every message.
        messages = self._reader.iter_messages([channel.topic], log_time_order=self._is_indexed)
        for schema, record, message in messages:
            if self._to_channel(schema, record) == channel:
                yield message.data


class _SqliteStorage:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        uri = f"{path.absolute().as_uri()}?immutable=1"
        self._database = stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
        rows = self._database.execute(
            "SELECT name, type, serialization_format, count(*), min(timestamp), max(timestamp) "
            "FROM messages JOIN topics ON topics.id = topic_id GROUP BY 1, 2, 3"
        ).fetchall()
        self.message_counts = Counter({Channel(*row[:3]): row[3] for row in rows})
        times = [time for row in rows for time in row[4:]]
        self.duration_seconds = (max(times, default=0) - min(times, default=0)) / 1e9

    def iter_messages(self, channel: Channel) -> Iterator[bytes]:
        query = (
            "SELECT messages.id FROM messages JOIN topics ON topics.id = topic_id "
            "WHERE name = ? AND type = ? AND serialization_format = ? ORDER BY timestamp, 1"
        )
        # Sorting only the ids keeps the frames out of SQLite's temporary storage.
        for row_id in self._database.execute(query, channel).fetchall():
            yield self._database.execute(
                "SELECT data FROM messages WHERE id = ?", row_id
            ).fetchone()[0]


class _Ros1Storage:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        from rosbags.rosbag1 import Reader

        self._reader = stack.enter_context(Reader(path))
        self.message_counts = Counter[Channel]()
        for connection in self._reader.connections:
            channel = Channel(connection.topic, connection.msgtype, "ros1")
            self.message_counts[channel] += connection.msgcount
        self.duration_seconds = max(self._reader.duration, 0) / 1e9

    def iter_messages(self, channel: Channel) -> Iterator[bytes]:
        connections = [c for c in self._reader.connections if (c.topic, c.msgtype) == channel[:2]]
        return (bytes(content) for _, _, content in self._reader.messages(connections))


STORAGE_TYPES: dict[str, Callable[[Path, ExitStack], Storage]] = {
    ".mcap": _McapStorage,
    ".db3": _SqliteStorage,
    ".bag": _Ros1Storage,
}


@contextmanager
def open_storage(path: Path) -> Iterator[Storage]:
    """Open a bag file by its suffix. A `.zstd` file is decompressed to a temporary one."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".zstd":
            import zstandard

            plain_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.stem)
            with zstandard.open(path) as source, plain_path.open("wb") as target:
                shutil.copyfileobj(source, target)
            path = plain_path
        yield STORAGE_TYPES[path.suffix.lower()](path, stack)


def decompress_message(content: bytes, channel: Channel) -> bytes:
    """Undo rosbag2's per-message compression. A CDR message begins with a zero byte."""
    if channel.encoding != "cdr" or not content.startswith(ZSTD_MAGIC):
        return content
    import zstandard

    return zstandard.ZstdDecompressor().decompressobj().decompress(content)
