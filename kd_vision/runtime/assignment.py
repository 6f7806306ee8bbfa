"""Minimum-cost assignment on a sparse graph. SciPy has one, but a robot need not have SciPy."""

import heapq
from collections import defaultdict
from collections.abc import Mapping


def assign_columns(costs: Mapping[int, Mapping[int, float]], max_cost: float) -> dict[int, int]:
    """Return a column per matched row. `costs[row][column]` holds the allowed pairs.

    The total is minimal, if an unmatched row costs `max_cost`. The method is that of shortest
    augmenting paths (Jonker and Volgenant, 1987).
    """
    # Each row has a private, negative column, which stands for no match.
    edges = {row: {**columns, ~row: max_cost} for row, columns in costs.items()}
    prices: defaultdict[int, float] = defaultdict(float)
    row_of: dict[int, int] = {}
    column_of: dict[int, int] = {}
    for new_row in edges:
        queue = [
            (cost + prices[column], column, new_row) for column, cost in edges[new_row].items()
        ]
        heapq.heapify(queue)
        reached: dict[int, tuple[float, int]] = {}  # by column: its distance, and the previous row
        while True:
            distance, column, row = heapq.heappop(queue)
            if column in reached:
                continue
            reached[column] = distance, row
            if column not in row_of:
                break
            row = row_of[column]
            offset = distance - edges[row][column] - prices[column]
            for other, cost in edges[row].items():
                heapq.heappush(queue, (offset + cost + prices[other], other, row))
        for other, (other_distance, _) in reached.items():
            prices[other] += distance - other_distance
        while (row := reached[column][1]) != new_row:
            row_of[column], column_of[row], column = row, column, column_of[row]
        row_of[column], column_of[row] = row, column
    return {row: column for row, column in column_of.items() if column >= 0}
