"""Small random models from NumPyro's handlers, and their comparison with NumPyro's own density.

`python tests/random_models.py START STOP` compares the models of a range of seeds.
"""

import contextlib
import sys
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import initialize_model
from scipy import stats

from numpyro_cnf._posterior.fit import guide_for

ROW_COUNT = 4
Y = jnp.array([0.3, -1.2, 0.8, 2.0])
MASK, OBS_MASK = jnp.array([True, True, False, True]), jnp.array([True, False, False, True])
TRANSITIONS = jnp.array([[0.8, 0.2], [0.3, 0.7]])

# Each option with its choices. A repeated choice is more likely.
OPTIONS = {
    "extra_global": (None, "beta", "simplex", "dynamic_bound", "affine", "param"),
    "has_plate": (True,) * 7 + (False,),
    "is_subsampled": (False, False, True),
    "has_inner_plate": (False, False, True),
    "has_local": (False, True),
    "label": (None, None, "bernoulli", "categorical"),
    "likelihood": ("normal", "normal", "bernoulli", "factor"),
    "mask": (None, None, "array", True, False, "latent"),
    "obs_mask": (None, None, "array", True, False),
    "scale": (None, None, 0.5, "array"),
    "scan": (None, None, None, "continuous", "markov"),
    "has_hidden_site": (False, False, True),
}
OUTER_HANDLERS = {
    "block_observation": lambda f: handlers.block(f, hide=["held_out"]),
    "block_seeded_latent": lambda f: handlers.block(handlers.seed(f, 3), hide=["spread"]),
    "block_latent": lambda f: handlers.block(f, hide=["spread"]),
    "block_label": lambda f: handlers.block(handlers.seed(f, 3), hide=["label"]),
    "condition": lambda f: handlers.condition(f, {"spread": 0.7}),
    "substitute_latent": lambda f: handlers.substitute(f, {"spread": 1.3}),
    "substitute_observation": lambda f: handlers.substitute(f, {"held_out": -2.0}),
    "scale": lambda f: handlers.scale(f, 2.0),
    "mask": lambda f: handlers.mask(f, np.array(True)),
    "seed": lambda f: handlers.seed(f, 5),
    "reparam": lambda f: handlers.reparam(
        f, {"local": LocScaleReparam(0), "shift": TransformReparam(), "state": LocScaleReparam(0.5)}
    ),
}


def sample_extra_global(kind, spread):
    if kind == "beta":
        return numpyro.sample("fraction", dist.Beta(2.0, 3.0))
    if kind == "simplex":
        return numpyro.sample("fractions", dist.Dirichlet(jnp.ones(3)))[0]
    if kind == "dynamic_bound":
        return numpyro.sample("bounded", dist.Uniform(0.0, spread))
    if kind == "affine":
        transform = dist.transforms.AffineTransform(1.0, spread)
        return numpyro.sample("shift", dist.TransformedDistribution(dist.Normal(), transform))
    return numpyro.param("offset", 0.4) if kind == "param" else 0.0


def sample_series(kind, mean, spread):
    def run_step(previous, y):
        if kind == "markov":
            state = numpyro.sample("regime", dist.Categorical(TRANSITIONS[previous]))
        else:
            state = numpyro.sample("state", dist.Normal(previous / 2, spread))
        numpyro.sample("signal", dist.Normal(mean + state), obs=y)
        return state, None

    scan(run_step, 0 if kind == "markov" else 0.0, Y)


def sample_rows(options, mean, spread, index):
    if options["has_local"]:
        mean = numpyro.sample("local", dist.Normal(mean, spread))
        numpyro.deterministic("doubled", 2 * mean)
    if options["label"]:
        is_bernoulli = options["label"] == "bernoulli"
        prior = (
            dist.Bernoulli(0.3) if is_bernoulli else dist.Categorical(jnp.array([0.2, 0.3, 0.5]))
        )
        label = numpyro.sample("label", prior)
        numpyro.deterministic("label_count", label.sum())
        mean = mean + label
    obs_mask = OBS_MASK[index] if options["obs_mask"] == "array" else options["obs_mask"]
    if options["likelihood"] == "factor":
        numpyro.factor("y", -((mean - Y[index]) ** 2))
    elif options["likelihood"] == "bernoulli":
        observed = (Y[index] > 0).astype(int)
        numpyro.sample("y", dist.Bernoulli(logits=mean), obs=observed, obs_mask=obs_mask)
    else:
        numpyro.sample("y", dist.Normal(mean, spread), obs=Y[index], obs_mask=obs_mask)


def create_model(options, handler_names, may_subsample):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        spread = numpyro.sample("spread", dist.LogNormal(0.0, 0.5))
        mean = numpyro.deterministic(
            "level", mean + sample_extra_global(options["extra_global"], spread)
        )
        if options["has_hidden_site"]:
            with handlers.block():
                mean = mean + numpyro.sample("hidden", dist.Normal())
        numpyro.sample("held_out", dist.Normal(mean), obs=9.0)
        if options["scan"]:
            sample_series(options["scan"], mean, spread)
        with contextlib.ExitStack() as stack:
            index = jnp.arange(ROW_COUNT)
            if options["has_plate"]:
                size = 2 if options["is_subsampled"] and may_subsample else None
                index = stack.enter_context(numpyro.plate("rows", ROW_COUNT, size))
                if options["has_inner_plate"]:
                    stack.enter_context(numpyro.plate("repeats", 2))
            if (mask := options["mask"]) is not None:
                masks = {"array": MASK[index], "latent": Y[index] < spread}
                stack.enter_context(handlers.mask(mask=masks.get(mask, mask)))
            if scale := options["scale"]:
                stack.enter_context(
                    handlers.scale(scale=1 + Y[index] ** 2 if scale == "array" else scale)
                )
            sample_rows(options, mean, spread, index)

    for name in handler_names:
        model = OUTER_HANDLERS[name](model)
    return model


def compute_expected_padding(model, options, handler_names, free):
    """Return the standard normal or uniform log density of each masked latent entry."""
    trace = handlers.trace(handlers.seed(model, 0)).get_trace()
    is_fixed = {"condition", "block_latent", "block_seeded_latent"} & set(handler_names)
    if options["mask"] == "latent" and not is_fixed:
        return 0.0
    if options["mask"] == "latent":  # The fixed value is not the same under another seed.
        return None
    total = 0.0
    for name in {"label", "y_unobserved"} & set(trace):
        fn, value = trace[name]["fn"], trace[name]["value"]
        is_masked = np.asarray(fn.log_prob(value) == 0)
        if name in free:
            total += np.sum(stats.norm.logpdf(free[name]) * is_masked)
        else:
            total -= is_masked.sum() * np.log(len(fn.enumerate_support(False)))
    return total


def compare_with_numpyro(seed):
    """Assert that we agree with NumPyro on the model of `seed`. Return how."""
    rng = np.random.default_rng(seed)
    options = {name: choices[rng.integers(len(choices))] for name, choices in OPTIONS.items()}
    handler_names = list(rng.choice(list(OUTER_HANDLERS), rng.integers(4), replace=False))
    # A subsample would take a key from the seed of the hidden labels, and so change them.
    options["is_subsampled"] &= "block_label" not in handler_names
    reference = create_model(options, handler_names, may_subsample=False)

    def trace_ours():
        model = guide_for(create_model(options, handler_names, True), (), None).model_for().exact
        model.require_valid_enumeration()
        return model.capture()

    try:
        info = initialize_model(jax.random.key(0), reference, validate_grad=False)
    except Exception as numpyro_error:
        try:
            trace_ours()
        except Exception as error:
            assert type(error) is type(numpyro_error), (error, numpyro_error)
            return "refused"
        raise AssertionError(f"NumPyro refuses the model: {numpyro_error!r}") from None

    model = trace_ours()
    assert model.shapes == {name: value.shape for name, value in info.param_info.z.items()}
    x, params = jnp.asarray(rng.uniform(-1, 1, model.dim), float), model.initial_params
    free = model.layout.unpack(x)
    padding = compute_expected_padding(reference, options, handler_names, free)
    padding = model.log_padding(x) if padding is None else padding
    assert_allclose(model.target.value(x, params), padding - info.potential_fn(free), 1e-4, 1e-4)

    expected, actual = info.postprocess_fn(free), model.constrain(x, params)
    # These depend on an enumerated site, and so have no value in the posterior.
    omitted = {"label_count"} & set(expected) if "label" in model.discrete else set()
    omitted |= {"y"} if "y_unobserved" in model.discrete else set()
    assert set(actual) == set(expected) - omitted
    for name, value in actual.items():
        assert_allclose(value, expected[name], 1e-4, 1e-5, err_msg=name)
    return "agrees"


def main(start, stop):
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for seed in range(start, stop):
        try:
            outcomes[compare_with_numpyro(seed)] += 1
        except Exception as error:
            outcomes["differs"] += 1
            print(seed, repr(error)[:300], flush=True)
        if seed % 100 == 99:  # Linux limits the memory maps of compiled programs.
            jax.clear_caches()
    print(dict(outcomes))
    return outcomes["differs"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
