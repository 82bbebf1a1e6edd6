"""Count the separate modes among a search's Gaussians, several of which may share one ridge."""

from collections.abc import Callable

import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._search.gaussian import LARGE

# Modes are separate if the log density falls this far below the lower of them, on the best path.
# Two equal normal components have such a barrier from about three standard deviations apart.
_MIN_BARRIER = 0.5
_NEIGHBOR_COUNT = 4
_PATH_POSITIONS = np.linspace(0, 1, 17)[1:-1]
# A path blends the straight line (0) with the ridge of the two Gaussians (1). A curved ridge of the
# posterior lies between them.
_BLENDS = np.linspace(0, 1, 9)


def count_modes(log_densities: Callable[[Rows], Values], gaussians: list[Whitening]) -> int:
    """Return the number of groups of `gaussians` that barriers of low density separate."""
    if len(gaussians) == 1:
        return 1
    centers = np.stack([gaussian.loc for gaussian in gaussians])
    peaks = log_densities(centers)
    distances = np.stack([np.linalg.norm(g.inv(centers), axis=1) for g in gaussians])
    nearest = np.argsort(np.minimum(distances, distances.T), 1)[:, : 1 + _NEIGHBOR_COUNT]
    pairs = sorted({(i, j) if i < j else (j, i) for i, row in enumerate(nearest) for j in row})
    saddles = []
    for first, second in pairs:
        if first == second:
            continue
        paths = _create_paths(gaussians[first], gaussians[second])
        lower_peak = min(peaks[first], peaks[second])
        # The middle alone rules out most pairs, at a fraction of the evaluations.
        if log_densities(paths[len(paths) // 2]).max() > lower_peak - _MIN_BARRIER:
            values = log_densities(paths.reshape(-1, paths.shape[-1])).reshape(paths.shape[:2])
            saddles.append((min(values.min(0).max(), lower_peak), first, second))
    groups = np.arange(len(gaussians))
    for saddle, *pair in sorted(saddles, reverse=True):
        first_group, second_group = (groups == groups[index] for index in pair)
        if saddle > min(peaks[first_group].max(), peaks[second_group].max()) - _MIN_BARRIER:
            groups[second_group] = groups[pair[0]]
    return len(set(groups))


def _create_paths(first: Whitening, second: Whitening) -> np.ndarray:
    """Return points between two Gaussians, of shape `(positions, blends, dim)`."""
    positions, dim = _PATH_POSITIONS[:, None], len(first.loc)
    line = first.loc + positions * (second.loc - first.loc)
    if dim == 1 or dim > LARGE:
        return line[:, None]
    # In the axes of this SVD, `first` is a standard normal and `second` has the scales `ratios`.
    relative = first.spread(second.scale * second.spread(np.eye(dim)) / first.scale, -1)
    _, ratios, axes = np.linalg.svd(relative)
    odds = np.geomspace(ratios.min() ** 2 / 1e3, ratios.max() ** 2 * 1e3, 256)[:, None]
    curve = odds / (odds + ratios**2) * (axes @ first.inv(second.loc))  # Ray and Lindsay (2005).
    # Equal steps along it, in the mean covariance, so that no step passes over a barrier.
    lengths = np.linalg.norm(np.diff(curve, axis=0) / np.hypot(1, ratios), axis=1).cumsum()
    ridge = first(curve[1 + np.searchsorted(lengths, _PATH_POSITIONS * lengths[-1])] @ axes)
    return line[:, None] + _BLENDS[:, None] * (ridge - line)[:, None]
