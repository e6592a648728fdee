"""What the library's own branch-and-bound searches share."""

from dataclasses import dataclass, field

import numpy as np

from bpsp_opt.arrays import Floats

WHOLE = 1e-6


@dataclass(order=True)
class Node:
    """`branch` is the column, side and distance by which it left its parent, until it is first solved."""

    bound: float
    lower: Floats = field(compare=False)
    upper: Floats = field(compare=False)
    branch: tuple[int, int, float] | None = field(default=None, compare=False)

    def fixing(self, column: int, side: int, distance: float = 0.0) -> Node:
        lower, upper = self.lower.copy(), self.upper.copy()
        lower[column] = upper[column] = (lower, upper)[side][column]
        return Node(self.bound, lower, upper, (column, side, distance) if distance else None)

    def split(self, column: int, value: float) -> list[Node]:
        """Below and above a value that is not whole."""
        lower, upper = self.lower.copy(), self.upper.copy()
        upper[column], lower[column] = np.floor(value), np.ceil(value)
        return [
            Node(self.bound, self.lower, upper, (column, 0, value - upper[column])),
            Node(self.bound, lower, self.upper, (column, 1, lower[column] - value)),
        ]


class Pseudocosts:
    """What branching down and up on each column has added to the bound, per unit of distance."""

    def __init__(self, columns: int) -> None:
        self.gains, self.counts = np.zeros((2, columns)), np.zeros((2, columns))

    def learn(self, column: int, side: int, gain: float) -> None:
        self.gains[side, column] += max(gain, 0.0)
        self.counts[side, column] += 1

    def best(self, distances: Floats) -> int:
        usual = self.gains.sum() / max(self.counts.sum(), 1) or 1.0
        rates = np.where(self.counts > 0, self.gains / np.maximum(self.counts, 1), usual)
        scores = np.maximum(rates * distances, WHOLE * usual).prod(axis=0)
        return int(np.argmax(np.where(distances.min(axis=0) > WHOLE, scores, -1)))
