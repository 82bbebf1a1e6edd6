"""Continuous normalizing flows for NumPyro: learned priors, guides and MCMC."""

from numpyro_cnf._distributions.accuracy import SolverError, solver_error
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.periodic import periodic
from numpyro_cnf._distributions.transform import CNFTransform
from numpyro_cnf._guides.elbo import HutchinsonELBO
from numpyro_cnf._guides.guide import AutoCNFNormal
from numpyro_cnf._io.files import load, save
from numpyro_cnf._mcmc.kernel import FlowHMC, FlowHMCState
from numpyro_cnf._ode.concat_squash import ConcatSquashField
from numpyro_cnf._ode.field import VectorField
from numpyro_cnf._ode.mlp import MLPField
from numpyro_cnf._ode.runge_kutta import RK4, RK38
from numpyro_cnf._ode.steps import AdaptiveSteps, FixedSteps
from numpyro_cnf._posterior.fit import fit_posterior
from numpyro_cnf._posterior.marginal import marginal
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._posterior.reach import Reach
from numpyro_cnf._posterior.reach_of_draws import reach
from numpyro_cnf._priors.fit import fit
from numpyro_cnf._priors.many import fit_many
from numpyro_cnf._priors.result import FitManyResult, FitResult
from numpyro_cnf._priors.sites import sample_sites
from numpyro_cnf._priors.trainable import trainable
from numpyro_cnf._report.corner import plot_corner
from numpyro_cnf._report.density import plot_density
from numpyro_cnf._report.inference_data import to_arviz
from numpyro_cnf._report.progress import plot_losses, plot_trajectories

__version__ = "0.3.0"

__all__ = [
    "RK4",
    "RK38",
    "AdaptiveSteps",
    "AutoCNFNormal",
    "CNFDistribution",
    "CNFTransform",
    "ConcatSquashField",
    "FitManyResult",
    "FitResult",
    "FixedSteps",
    "FlowHMC",
    "FlowHMCState",
    "HutchinsonELBO",
    "MLPField",
    "Posterior",
    "Reach",
    "SolverError",
    "VectorField",
    "fit",
    "fit_many",
    "fit_posterior",
    "load",
    "marginal",
    "periodic",
    "plot_corner",
    "plot_density",
    "plot_losses",
    "plot_trajectories",
    "reach",
    "sample_sites",
    "save",
    "solver_error",
    "to_arviz",
    "trainable",
]
