"""Choose which of a model's axes to try as groups, and which as a series."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from numpyro_cnf._model.split import Split
from numpyro_cnf._structure.group_search import GroupSearcher
from numpyro_cnf._structure.searcher import Structure
from numpyro_cnf._structure.series import MOST_BANDWIDTH
from numpyro_cnf._structure.series_search import SeriesSearcher


@dataclasses.dataclass(frozen=True)
class _Settings:
    least_groups: int = 25
    """With fewer, one flow over all the coordinates fits well, and plain draws are closer."""
    least_steps: tuple[int, int] = (50, 200)
    """A series has this many steps, or this many coordinates, as a small grid does."""
    most_width: int = 16
    """The coordinates of one group. Its algebra unrolls, and its lattice thins out."""
    most_globals: tuple[int, int] = (32, 200)
    """Whatever the locals, and if those outnumber them by `outnumbering`."""
    outnumbering: int = 5
    most_cells: int = 2**26
    """The numbers in the regression of the locals on the globals."""


_SETTINGS = _Settings()


def find_structure(splits: Sequence[Split], *problem: Any) -> Structure | None:
    """Groups if any split has them, and else a series. `problem` is the fields of a `Searcher`."""
    splits = [split for split in splits if _is_promising(split)]
    for searcher, suits in ((GroupSearcher, _suits_groups), (SeriesSearcher, _suits_series)):
        for split in filter(suits, splits):
            if structure := searcher(*problem)(split):
                return structure
    return None


def _is_promising(split: Split) -> bool:
    count, others = split.num_globals, split.layout.size - split.num_globals
    few, most = _SETTINGS.most_globals
    cells = (1 + count) * others * (2 + split.width)
    return (
        count <= max(few, min(most, others / _SETTINGS.outnumbering))
        and cells <= _SETTINGS.most_cells
    )


def _suits_groups(split: Split) -> bool:
    return split.num_groups >= _SETTINGS.least_groups and split.width <= _SETTINGS.most_width


def _suits_series(split: Split) -> bool:
    steps, coordinates = _SETTINGS.least_steps
    is_long = split.num_groups >= steps or split.num_groups * split.width >= coordinates
    return is_long and split.width <= MOST_BANDWIDTH
