"""How named variables lie in a flow's vector."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """Variables in order, each flattened, followed by `augment` extra coordinates."""

    names: tuple[str, ...] | None
    """`None` for a plain array, which counts as one variable."""
    shapes: tuple[tuple[int, ...], ...]
    augment: int = 0

    @property
    def size(self) -> int:
        """The number of real coordinates."""
        return sum(map(math.prod, self.shapes))

    def described(self) -> dict[str, tuple[int, ...]] | int:
        """What two tables must share: the shapes by name, or else the number of columns."""
        return dict(zip(self.names, self.shapes, strict=True)) if self.names else self.size

    def labels(self) -> list[str]:
        """A label for each real coordinate, such as `beta[0]`."""
        return [
            f"{name}[{', '.join(map(str, index))}]" if shape else name
            for name, shape in zip(self.names or ("x",), self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def unpack(self, vector: Any) -> dict[str, Any]:
        """The real variables in `vector`, by name."""
        return dict(zip(self.names or ("x",), pieces(vector, self.shapes), strict=True))

    def pack(self, values: Any) -> Any:
        """Turn a dict or a DataFrame of the named variables into vectors; pass arrays on."""
        if self.names is None or not (isinstance(values, Mapping) or hasattr(values, "columns")):
            return values
        labels, columns = [name for name, _ in values.items()], [v for _, v in values.items()]
        # A flow from an older file may have whole tuples as its names.
        names = [*map(str, labels), *name_columns(labels)]
        by_name = dict(zip(names, columns * 2, strict=True))
        arrays = []
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in by_name:
                raise ValueError(f"{name!r} is missing. Supply all of {list(self.names)}.")
            array = jnp.asarray(by_name[name], float)
            if array.shape[max(array.ndim - len(shape), 0) :] != shape:
                raise ValueError(f"{name!r} must end in shape {shape}, but has {array.shape}.")
            arrays.append(array)
        return join(arrays, self.shapes)


def name_columns(labels: Iterable[Any]) -> list[str]:
    """Return a name for each column. Of labels such as `("x", "$x$")`, the first part suffices."""
    labels = list(labels)
    names = [str(label[0] if isinstance(label, tuple) and label else label) for label in labels]
    return names if len(set(names)) == len(names) else list(map(str, labels))


def pieces(vector: Any, shapes: Sequence[tuple[int, ...]]) -> Iterator[Any]:
    """Cut the last axis of `vector` into arrays that end in `shapes`."""
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape)
        yield vector[..., start:stop].reshape(vector.shape[:-1] + shape)
        start = stop


def join(arrays: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Array:
    """The inverse of `pieces`. The leading axes broadcast."""
    flat = [
        array.reshape(*array.shape[: array.ndim - len(shape)], math.prod(shape))
        for array, shape in zip(arrays, shapes, strict=True)
    ]
    batch = jnp.broadcast_shapes(*(part.shape[:-1] for part in flat))
    return jnp.concatenate([jnp.broadcast_to(part, batch + part.shape[-1:]) for part in flat], -1)
