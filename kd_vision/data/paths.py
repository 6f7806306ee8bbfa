"""Resolves the paths that a label set stores, and works around libraries' limits on file names."""

import filecmp
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from kd_vision.utils.errors import UserError

PROBED_PATHS = 20


def resolve_paths(
    label_file: Path,
    stored_paths: Sequence[str],
    roots: Sequence[Path],
    *,
    related_paths: Sequence[str] = (),
    is_relocated: bool = False,
) -> list[Path]:
    """Resolve all of `stored_paths` under one of `roots`, so that none falls back to another file.

    A set may have moved since it was exported, so a leading part that all paths share, including
    `related_paths`, may be dropped. The parent directory's name is kept, unless the paths point
    outside the set or `is_relocated`.
    """
    if not stored_paths:
        return []
    # PureWindowsPath accepts both separators.
    paths = [Path(PureWindowsPath(path.strip()).as_posix()) for path in stored_paths]
    related = [Path(PureWindowsPath(path.strip()).as_posix()) for path in related_paths]
    directories = [path.parts[:-1] for path in (*paths, *related)]
    prefix = os.path.commonprefix(directories)  # noqa: RUF071 (compares whole components)
    is_foreign = is_relocated or bool(prefix and prefix[0].endswith(("/", ":", "..")))
    min_parts = 1 if is_foreign and (paths[0].suffix or prefix == ("..",)) else 2
    max_dropped = max(0, min(len(prefix), min(len(path.parts) for path in paths) - min_parts))
    probed = paths[:: -(-len(paths) // PROBED_PATHS)]
    for dropped in range(max_dropped + 1):
        hit_counts = {
            root: sum(root.joinpath(*path.parts[dropped:]).exists() for path in probed)
            for root in roots
        }
        if not (max_hits := max(hit_counts.values())):
            continue
        root, *others = (root for root, count in hit_counts.items() if count == max_hits)
        resolved = [root.joinpath(*path.parts[dropped:]) for path in paths]
        for stored, path in zip(stored_paths, resolved, strict=True):
            if not path.exists():
                raise UserError(f"{label_file} names {stored.strip()}, but {path} does not exist")
        for other in others:
            _reject_ambiguity(label_file, resolved[0], other.joinpath(*paths[0].parts[dropped:]))
        return resolved
    searched = ", ".join(dict.fromkeys(str(root / paths[0]) for root in roots))
    raise UserError(f"{label_file} names {stored_paths[0].strip()}, which is not at {searched}")


def _reject_ambiguity(label_file: Path, path: Path, other: Path) -> None:
    if other.exists() and not (path.samefile(other) or filecmp.cmp(path, other, shallow=False)):
        raise UserError(f"{label_file} could mean {path} or {other}: move one of them")


@contextmanager
def link_with_plain_name(path: Path) -> Iterator[Path]:
    """Yield a link to `path`: OpenCV crashes on non-UTF-8 names, and FFmpeg expands `%d`."""
    with tempfile.TemporaryDirectory() as directory:
        link = Path(directory, f"video{path.suffix.lower()}")
        link.symlink_to(path.absolute())
        yield link
