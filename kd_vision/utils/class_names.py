"""Matches classes by name, across label sets, teachers and weights."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kd_vision.utils.errors import UserError

# VOC's other two, diningtable and pottedplant, differ from COCO's only by a space.
DEFAULT_SYNONYMS = ("aeroplane=airplane", "motorbike=motorcycle", "sofa=couch", "tvmonitor=tv")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _group_synonyms(synonyms: Iterable[str]) -> dict[str, str]:
    """Map each normalized name in `synonyms` to a representative of its group."""
    groups: dict[str, frozenset[str]] = {}
    for synonym in synonyms:
        names = [_normalize_name(name) for name in synonym.split("=")]
        if len(names) < 2 or not all(names):
            raise UserError(f"a synonym is written as NAME=NAME, not {synonym!r}")
        group = frozenset(names).union(*(groups.get(name, ()) for name in names))
        groups.update(dict.fromkeys(group, group))
    return {name: min(group) for name, group in groups.items()}


class ClassNames:
    """Names match if they are equal or the user's synonyms.

    They also match regardless of case, spaces, hyphens, underscores and the default synonyms,
    unless either list has several classes that differ only in those.
    """

    def __init__(self, synonyms: Sequence[str] = ()) -> None:
        self._user_groups = _group_synonyms(synonyms)
        self._all_groups = _group_synonyms([*DEFAULT_SYNONYMS, *synonyms])

    def _get_strict_key(self, name: str) -> str:
        return self._user_groups.get(_normalize_name(name), unicodedata.normalize("NFC", name))

    def _get_loose_key(self, name: str) -> str:
        normalized = _normalize_name(name)
        return self._all_groups.get(normalized, normalized)

    def _group_strict_keys(self, names: Iterable[str]) -> dict[str, set[str]]:
        groups = defaultdict(set)
        for name in names:
            groups[self._get_loose_key(name)].add(self._get_strict_key(name))
        return groups

    def find_indices(self, names: Sequence[str], candidates: Sequence[str]) -> dict[str, int]:
        """Return the index in `candidates` of each name that matches one."""
        indices = {self._get_strict_key(n): i for i, n in reversed(list(enumerate(candidates)))}
        name_groups, candidate_groups = map(self._group_strict_keys, (names, candidates))
        matches = {}
        for name in names:
            key, loose_key = self._get_strict_key(name), self._get_loose_key(name)
            if len(name_groups[loose_key]) == len(candidate_groups[loose_key]) == 1:
                (key,) = candidate_groups[loose_key]
            if key in indices:
                matches[name] = indices[key]
        return matches

    def merge_lists(self, *name_lists: Sequence[str]) -> list[str]:
        """Return one name per class, in its first spelling."""
        merged: list[str] = []
        for names in name_lists:
            matches, new_names = self.find_indices(names, merged), dict[str, str]()
            for name in names:
                if name not in matches:
                    new_names.setdefault(self._get_strict_key(name), name)
            merged += new_names.values()
        return merged
