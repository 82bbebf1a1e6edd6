"""The trainable part of a distribution: its networks' weights."""

import equinox as eqx
import jax
from jax import Array

from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.split import SplitField
from numpyro_cnf._distributions.transform import CNFTransform, blocks_of, map_blocks


def weights_of(distribution: CNFDistribution) -> list[list[Array]]:
    """The network weights of each block and of any embedding, and nothing else."""
    owners = *blocks_of(distribution.transforms), distribution.embedding
    return [list(owner.split.weights.values()) for owner in owners if owner is not None]


def with_weights(distribution: CNFDistribution, weights: list[list[Array]]) -> CNFDistribution:
    """The same distribution with other weights, laid out as `weights_of` gives them."""
    remaining = iter(weights)

    def renewed(split: SplitField) -> SplitField:
        arrays = dict(zip(split.weights, next(remaining), strict=True))
        return eqx.tree_at(lambda s: s.weights, split, arrays)

    def replace(block: CNFTransform) -> CNFTransform:
        return block.with_fields(split=renewed(block.split), coverage=None)

    transforms, embedding = map_blocks(replace, distribution.transforms), distribution.embedding
    if embedding is not None:
        embedding = eqx.tree_at(lambda e: e.split, embedding, renewed(embedding.split))
    return distribution.with_fields(transforms=transforms, embedding=embedding)


def require_weights(distribution: CNFDistribution) -> CNFDistribution:
    """Return `distribution`, or raise if it has nothing to train."""
    if not jax.tree.leaves(weights_of(distribution)):
        raise ValueError(
            "The flow has no weights to train. Make its field an Equinox module that holds its "
            "arrays: arrays that a function closes over are not trained."
        )
    return distribution
