"""A lazy mapping of weights, for models whose whole weights may not fit in memory together."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor


class OneByOne(Mapping[str, Tensor]):
    """A mapping that calls `make` to produce a weight each time it is looked up, and keeps none."""

    def __init__(self, names: Sequence[str], make: Callable[[str], Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._make = make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
