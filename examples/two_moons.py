"""Two moons: draws on their way through a CNF, above the layers of a neural spline flow."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import paramax
from common import options
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import Normal
from flowjax.flows import coupling_flow
from flowjax.train import fit_to_data
from sklearn.datasets import make_moons
from textbook import textbook_settings

import numpyro_cnf as cnf

PANELS, DRAWS = 8, 5000


def spline_frames(key, data, epochs):
    """Draws before the first layer of a trained spline flow, and after each layer."""
    spline = RationalQuadraticSpline(knots=8, interval=4)
    flow = coupling_flow(
        key,
        base_dist=Normal(jnp.zeros(2)),
        transformer=spline,
        flow_layers=PANELS - 1,
        invert=False,
    )
    flow = paramax.unwrap(
        fit_to_data(key, flow, data, learning_rate=3e-3, batch_size=256, max_epochs=epochs)[0]
    )
    frames = [flow.base_dist.sample(key, (DRAWS,))]
    for i in range(PANELS - 1):
        layer = jax.tree.map(
            lambda a, i=i: a[i] if isinstance(a, jax.Array) else a, flow.bijection.bijection
        )
        frames.append(jax.vmap(layer.transform)(frames[-1]))
    return frames


def main():
    args = options(
        __doc__,
        textbook={"action": "store_true", "help": "use the published recipe, not the defaults"},
        divergence={"choices": ["exact", "hutchinson"], "default": "exact"},
    )
    keys = jax.random.split(jax.random.key(0), 3)
    train, test = (make_moons(10_000, noise=0.05, random_state=seed)[0] for seed in (0, 1))
    train, test = ((x - train.mean(0)) / train.std(0) for x in (train, test))

    settings = {"num_steps": 20} if args.short else {}
    if args.textbook:
        settings = textbook_settings(keys[0], 2 if args.short else 2000)
    result = cnf.fit(keys[1], train, divergence=args.divergence, **settings)
    print(result)
    print(f"Test loss: {-result.distribution.log_prob(test).mean():.3f} nats.")

    figure, axes = plt.subplots(2, PANELS, figsize=(15, 4.6), layout="constrained")
    cnf.plot_trajectories(result, num_samples=DRAWS, num_times=PANELS, ax=axes[0])
    frames = spline_frames(keys[2], jnp.asarray(train), 1 if args.short else 40)
    for layer, (ax, frame) in enumerate(zip(axes[1], frames, strict=True)):
        ax.hist2d(
            *frame.T,
            60,
            [axes[0, 0].get_xlim(), axes[0, 0].get_ylim()],
            cmap="Blues",
            rasterized=True,
        )
        ax.set_title(f"after layer {layer}" if layer else "base", fontsize="medium")
        ax.tick_params(labelleft=layer == 0)
    axes[0, 0].set_ylabel("continuous flow")
    axes[1, 0].set_ylabel("spline flow")
    for suffix in ("png", "pdf"):
        figure.savefig(args.output / f"two_moons.{suffix}", dpi=80)
        print("Saved", args.output / f"two_moons.{suffix}")


if __name__ == "__main__":
    main()
