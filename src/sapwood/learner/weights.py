"""Whole weights, each made when it is asked for, since all together may not fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor


class OneByOne(Mapping[str, Tensor]):
    def __init__(self, names: Sequence[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
