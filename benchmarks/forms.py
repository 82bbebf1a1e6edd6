"""NUTS under a learned prior: sampling the value, or sampling the base."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import TransformReparam

import numpyro_cnf as cnf
from benchmarks.solves import KEY


def run(options):
    a, noise = np.random.default_rng(0).standard_normal((2, 5000))
    banana = np.stack([a, a**2 + 0.2 * noise], 1)
    steps, draws = (10, 20) if options.quick else (3000, 2000)
    prior = cnf.fit(KEY, banana, method="flow_matching", num_steps=steps, progress_bar=False)

    def model(noise):
        z = numpyro.sample("z", prior.distribution)
        numpyro.sample("y", dist.Normal(z, noise), obs=np.ones(2))

    forms = {"value": model, "base": numpyro.handlers.reparam(model, {"z": TransformReparam()})}
    for noise in [1.0] if options.quick else [10.0, 1.0, 0.1, 0.01]:
        row = {"observation noise": noise}
        for name, form in forms.items():
            mcmc = MCMC(NUTS(form), num_warmup=draws // 4, num_samples=draws, progress_bar=False)
            mcmc.run(KEY, noise, extra_fields=("num_steps",))
            size = effective_sample_size(np.asarray(mcmc.get_samples(True)["z"])).min()
            row[name] = float(1000 * size / mcmc.get_extra_fields()["num_steps"].sum())
        yield row
