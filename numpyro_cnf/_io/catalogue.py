"""The classes that a file may name, and the attributes that rebuild each one.

Loading calls only what is listed here. The names are part of the file format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from numpyro_cnf._distributions.bounds import Bounds, DataBounds
from numpyro_cnf._distributions.coverage import Coverage
from numpyro_cnf._distributions.domains import Box, Sphere
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._distributions.maps import ConditionalShift, Each, Marginals, Radial, Whitening
from numpyro_cnf._distributions.periodic import Periodic
from numpyro_cnf._distributions.spline import Splines
from numpyro_cnf._distributions.torus import AngleShift, Circles, WrappedNormal
from numpyro_cnf._ode.cells import Cells
from numpyro_cnf._ode.region import Region
from numpyro_cnf._ode.runge_kutta import RK4, RK38
from numpyro_cnf._ode.steps import AdaptiveSteps, FixedSteps


class Entry(NamedTuple):
    """A class, the attributes to save, and how to call it with them by name."""

    cls: type
    attributes: tuple[str, ...]
    build: Callable


def _entries(module: Any, attributes: str, names: str) -> dict[str, Entry]:
    classes = {name: getattr(module, name) for name in names.split()}
    return {name: Entry(cls, tuple(attributes.split()), cls) for name, cls in classes.items()}


def _own(cls: type, attributes: str, build: Callable | None = None) -> dict[str, Entry]:
    return {cls.__name__: Entry(cls, tuple(attributes.split()), build or cls)}


CLASSES: dict[str, Entry] = {
    **_entries(dist, "loc scale", "Normal Cauchy Laplace Logistic Gumbel SoftLaplace"),
    **_entries(dist, "df loc scale", "StudentT"),
    **_entries(dist, "low high", "Uniform"),
    **_entries(dist, "scale", "HalfNormal HalfCauchy"),
    **_entries(dist, "rate", "Exponential"),
    **_entries(dist, "concentration rate", "Gamma"),
    **_entries(dist, "concentration1 concentration0", "Beta"),
    **_entries(dist, "loc scale_tril", "MultivariateNormal"),
    **_entries(dist, "df loc scale_tril", "MultivariateStudentT"),
    **_entries(dist, "loc cov_factor cov_diag", "LowRankMultivariateNormal"),
    **_entries(dist, "logits", "CategoricalLogits"),
    **_entries(dist, "probs", "CategoricalProbs"),
    **_entries(dist, "mixing_distribution component_distribution", "MixtureSameFamily"),
    **_entries(dist, "base_dist reinterpreted_batch_ndims", "Independent"),
    **_entries(dist, "base_dist batch_shape", "ExpandedDistribution"),
    **_entries(transforms, "loc scale domain", "AffineTransform"),
    **_entries(transforms, "domain", "ExpTransform"),
    **_entries(transforms, "exponent", "PowerTransform"),
    **_entries(transforms, "permutation", "PermuteTransform"),
    **_entries(transforms, "loc scale_tril", "LowerCholeskyAffine"),
    **_entries(transforms, "parts", "ComposeTransform"),
    **_entries(transforms, "base_transform reinterpreted_batch_ndims", "IndependentTransform"),
    **_entries(
        transforms,
        "",
        "IdentityTransform SigmoidTransform SoftplusTransform OrderedTransform "
        "StickBreakingTransform",
    ),
    **_entries(constraints, "lower_bound upper_bound", "interval open_interval"),
    **_entries(constraints, "lower_bound", "greater_than greater_than_eq"),
    **_entries(constraints, "upper_bound", "less_than less_than_eq"),
    **_entries(constraints, "event_dim", "zero_sum"),
    **_entries(constraints, "cseq dim lengths", "cat" * hasattr(constraints, "cat")),
    **_entries(constraints, "base_constraint reinterpreted_batch_ndims", "independent"),
    **_entries(
        diffrax,
        "",
        "Euler Heun Midpoint Ralston Bosh3 Tsit5 Dopri5 Dopri8 ReversibleHeun LeapfrogMidpoint "
        "Kvaerno3 Kvaerno4 Kvaerno5 DirectAdjoint ForwardMode BacksolveAdjoint",
    ),
    **_entries(diffrax, "checkpoints", "RecursiveCheckpointAdjoint"),
    **_own(type(transforms.ExpTransform().inv), "inv", lambda inv: inv.inv),
    **_own(RK4, ""),
    **_own(RK38, ""),
    **_own(FixedSteps, "n solver adjoint"),
    **_own(AdaptiveSteps, "rtol atol solver max_steps adjoint"),
    **_own(Layout, "names shapes augment"),
    **_own(Radial, "scale gain"),
    **_own(Whitening, "loc scale axes stretch"),
    **_own(Marginals, "loc scale knee centre spread"),
    **_own(ConditionalShift, "slopes encoder condition"),
    **_own(Each, "maps"),
    **_own(Bounds, "parts shapes"),
    **_own(DataBounds, "parts shapes stand_ins"),
    **_own(Box, "lower_bound upper_bound softness"),
    **_own(Periodic, "lower_bound upper_bound"),
    **_own(Sphere, "centre"),
    **_own(Splines, "inputs outputs slopes knee"),
    **_own(AngleShift, "unit loc centres slopes windings angles"),
    **_own(Circles, "periods angles whole"),
    **_own(WrappedNormal, "scale circles"),
    **_own(Coverage, "rows scale conditions names"),
    **_own(Region, "low high periods angles"),
    **_own(Cells, "locs roots inverses"),
}
CLASSES["Inverse"] = CLASSES.pop(type(transforms.ExpTransform().inv).__name__)

CONSTRAINTS = {
    name: getattr(constraints, name)
    for name in (
        "real", "real_vector", "positive", "nonnegative", "softplus_positive", "unit_interval",
        "circular", "simplex", "ordered_vector", "positive_ordered_vector", "l1_ball",
        "corr_cholesky", "corr_matrix", "lower_cholesky", "positive_definite",
        "positive_semidefinite", "softplus_lower_cholesky", "scaled_unit_lower_cholesky",
    )
}  # fmt: skip
