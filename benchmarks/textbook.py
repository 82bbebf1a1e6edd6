"""The standard two-moons experiment, beside the stock recipe and our defaults."""

import jax.numpy as jnp

import numpyro_cnf as cnf
from benchmarks import datasets, stock
from benchmarks.solves import KEY, with_gradient
from benchmarks.timing import cold, race, timed
from examples.textbook import textbook_settings


def run(options):
    train, test, _ = datasets.load("moons", None)

    def fitted(label, **settings):
        cold()
        flow, seconds = timed(
            lambda: cnf.fit(KEY, train, progress_bar=False, **settings).distribution
        )
        converged = flow.with_steps(cnf.AdaptiveSteps(rtol=1e-6, atol=1e-6))
        return {
            "run": label,
            "test loss": -float(converged.log_prob(test[:20_000]).mean()),
            "s": seconds,
        }

    settings = textbook_settings(KEY, 1 if options.quick else 2000)
    if not options.quick:
        fields = [block.field for block in settings["flow"].transforms]
        call = with_gradient(
            lambda f, x: stock.log_prob(f, x, t1=0.5), fields, jnp.asarray(train[:500], float)
        )
        yield {
            "run": "stock recipe: 4,000 times one measured batch",
            "s": 4000 * race([call], 2.0)[1][0],
        }
        yield fitted("defaults")
        yield fitted("flow matching, 2,000 batches", method="flow_matching", num_steps=2000)
    for divergence in options.select(["exact"] if options.quick else ["exact", "hutchinson"]):
        yield fitted(f"textbook recipe, {divergence}", divergence=divergence, **settings)
