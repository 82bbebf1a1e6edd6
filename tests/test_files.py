"""Saving and loading."""

import json
import os
import pickle
import signal
import struct
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import safetensors.numpy
from helpers import (
    KEY,
    MATRIX,
    Linear,
    curved_flow,
    linear_flow,
    output,
    python,
    regression,
    regression_data,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.distributions import transforms

import numpyro_cnf as cnf
from numpyro_cnf._io import container

FIXTURES = Path(__file__).parent / "fixtures"
X = np.array([[0.5, 1.0], [1.5, 2.0]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "flow.safetensors"


def test_files_of_format_1_still_give_their_values():
    """The fixtures and their values were written by JAX 0.10. Never write them again."""
    expected = json.loads((FIXTURES / "format_1.json").read_text())
    flow = cnf.load(FIXTURES / "format_1_prior.safetensors").given({"dose": 0.5})
    assert flow.layout.labels() == ["rate", "shares[0]", "shares[1]", "shares[2]"]
    assert_allclose(flow.log_prob(np.array(expected["values"])), expected["log_prob"], atol=2e-5)
    assert not flow.support(jnp.array([-1.0, 0.2, 0.3, 0.5]))
    posterior = cnf.load(
        FIXTURES / "format_1_posterior.safetensors", model=regression, model_args=regression_data()
    )
    density = posterior.guide.get_posterior(posterior.params).log_prob(np.array(expected["latent"]))
    assert_allclose(density, expected["latent_log_prob"], atol=1e-3)


@pytest.mark.long
def test_a_prior_and_a_posterior_are_the_same_in_a_new_process(banana, posterior, tmp_path):
    cnf.save(tmp_path / "prior", banana.distribution)
    cnf.save(tmp_path / "posterior", posterior)
    code = f"""
import json, sys, numpy as np, helpers, numpyro_cnf as cnf
prior = cnf.load(sys.argv[1] + "/prior")
args = helpers.regression_data()
posterior = cnf.load(sys.argv[1] + "/posterior", model=helpers.regression, model_args=args)
draws = posterior.resample(helpers.KEY, (3,))["beta"]
log_prob = prior.log_prob(np.array({X.tolist()}))
print(json.dumps([prior.layout.names, log_prob.tolist(), draws.tolist(), repr(posterior)]))
"""
    names, log_prob, draws, text = json.loads(output(python(code, tmp_path, PYTHONHASHSEED="7")))
    assert (names, log_prob, text) == (
        ["a", "b"],
        banana.distribution.log_prob(X).tolist(),
        repr(posterior),
    )
    assert_allclose(draws, posterior.resample(KEY, (3,))["beta"], rtol=1e-5)


def test_a_posterior_needs_its_own_model_and_data(posterior, path):
    cnf.save(path, posterior)
    design, y = regression_data()
    with pytest.raises(ValueError, match="needs its model"):
        cnf.load(path)
    with pytest.raises(ValueError, match="arguments differ"):
        cnf.load(path, model=regression, model_args=(design, y + (np.arange(len(y)) == 0)))


def test_a_hand_built_chain(path):
    steps = cnf.AdaptiveSteps(
        rtol=1e-4, solver=diffrax.Dopri5(), adjoint=diffrax.RecursiveCheckpointAdjoint(3)
    )
    squash = cnf.CNFTransform(
        cnf.ConcatSquashField(2, key=KEY, width=4, condition_dim=2),
        steps=steps,
        t1=0.5,
        condition=X,
    )
    chain = [
        curved_flow().transforms[0].inv,
        squash,
        transforms.SoftplusTransform(),
        transforms.ExpTransform().inv,
    ]
    flow = cnf.CNFDistribution(dist.StudentT(4.0).expand([2]), chain)
    cnf.save(path, flow)
    loaded = cnf.load(path)
    assert repr(loaded) == repr(flow) and loaded.transforms[1].steps == steps
    assert np.array_equal(loaded.log_prob(X), flow.log_prob(X))


def test_a_custom_field_needs_a_matching_template(path):
    cnf.save(path, linear_flow())
    assert np.array_equal(
        cnf.load(path, field=Linear(jnp.zeros((2, 2)))).log_prob(X), linear_flow().log_prob(X)
    )
    with pytest.raises(ValueError, match="field=template"):
        cnf.load(path)
    with pytest.raises(ValueError, match=r"'matrix' it has \(3, 3\)"):
        cnf.load(path, field=Linear(jnp.zeros((3, 3))))


def test_float64_is_never_narrowed(path):
    with jax.enable_x64():
        flow = cnf.CNFDistribution(curved_flow(), transforms.AffineTransform(1e4 + 1e-4, 1e-3))
        cnf.save(path, flow)
        assert np.array_equal(cnf.load(path).log_prob(1e4 + X / 1e3), flow.log_prob(1e4 + X / 1e3))
    with jax.enable_x64(False), pytest.raises(ValueError, match="enable_x64"):
        cnf.load(path)


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(path, banana):
    path.write_bytes(b"old")
    odd_base = cnf.CNFDistribution(dist.Weibull(jnp.ones(2), 1.0), curved_flow().transforms)
    stack = jax.vmap(linear_flow)(np.stack([MATRIX] * 2))
    for value, message in ((odd_base, "Weibull"), (stack, "stack"), (banana, r"\.distribution")):
        with pytest.raises((TypeError, ValueError), match=message):
            cnf.save(path, value)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_a_killed_save_leaves_the_old_file_whole(path):
    cnf.save(path, curved_flow())
    before = path.read_bytes()
    code = """
import os, signal, sys, helpers, numpyro_cnf as cnf
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
cnf.save(sys.argv[1], helpers.curved_flow(seed=2))
"""
    process = python(code, path)
    process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL and path.read_bytes() == before


def test_foreign_and_newer_files(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no file"):
        cnf.load(path)
    path.write_bytes(pickle.dumps({"weights": 1}))
    with pytest.raises(ValueError, match="not written by"):
        cnf.load(path)
    safetensors.numpy.save_file({"weights": np.ones(2)}, path)
    with pytest.raises(ValueError, match="not one from"):
        cnf.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        cnf.save(path, curved_flow())
    with pytest.raises(ValueError, match="upgrade"):
        cnf.load(path)


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_any_truncation_or_changed_byte_is_refused(tmp_path_factory, position, change):
    content = bytearray((FIXTURES / "format_1_prior.safetensors").read_bytes())
    index = int(position * len(content))
    if change:
        content[index] ^= change
    else:
        del content[index:]
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged|version|not one from"):
        cnf.load(path)


def test_absurd_sizes_are_refused_under_a_memory_cap(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}})
    (tmp_path / "header").write_bytes(struct.pack("<Q", 2**60) + b"{}")
    (tmp_path / "array").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    cnf.save(tmp_path / "whole", curved_flow())
    text, arrays, _ = container.read(tmp_path / "whole")
    lies = {
        "dim": ("[2, 16, 2, 0, 3]", "[1000000000, 16384, 2, 0, 3]"),
        "depth": ("[2, 16, 2, 0, 3]", "[2, 16, 1000000000, 0, 3]"),
        "harmonics": ("[2, 16, 2, 0, 3]", "[2, 16, 2, 0, 1000000000]"),
        "base": ('{"tuple": [2]}', '{"tuple": [1000000000000, 2]}'),
        "steps": ('"n": 8', '"n": 1000000000000'),
        "code": ('"Normal"', '"os.system"'),
    }
    for name, (old, new) in lies.items():
        assert old in text
        container.write(tmp_path / name, json.loads(text.replace(old, new)), arrays)
    code = """
import resource, sys, numpyro_cnf as cnf
cnf.load(sys.argv[1] + "/whole")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
for name in sys.argv[2:]:
    try:
        cnf.load(sys.argv[1] + "/" + name)
    except ValueError:
        print(name)
"""
    names = ["header", "array", *lies]
    if Path("/proc/self/statm").exists():
        assert output(python(code, tmp_path, *names, JAX_PLATFORMS="cpu")).split() == names
