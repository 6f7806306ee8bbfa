"""A table whose columns are a dataclass's arrays."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from kd_vision.utils.array_types import Array

Table = TypeVar("Table", bound="ArrayTable")


class ArrayTable:
    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self: Table, rows: Array) -> Table:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def concatenate(cls: type[Table], parts: Sequence[Table]) -> Table:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))
