"""What a benchmark is made of."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

# Values by name, the unit included. The first is the headline.
Figures = dict[str, float]


class BenchmarkError(Exception):
    """A server did not start, or gave a wrong answer."""


@dataclass(frozen=True)
class Options:
    seconds: int
    quick: bool

    def size(self, full: int) -> int:
        return full // 10 if self.quick else full


# Sets a contender up, and gives the function that measures one round.
Trial = Callable[[Options], AbstractContextManager[Callable[[], Figures]]]


@dataclass(frozen=True)
class Target:
    """A bound on a contender's figure, or on its ratio to that of `against`."""

    contender: str
    figure: str
    relation: str
    bound: float
    against: str | None = None


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    trials: dict[str, Trial]
    targets: tuple[Target, ...] = ()
    rounds: int = 3
    charted: bool = False
    by_default: bool = True
