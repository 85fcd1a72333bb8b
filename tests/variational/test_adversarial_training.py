"""Each stage of training an implicit q, in one dimension, where the answers have closed forms."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy import stats

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.training import Schedule
from ddre_cli.runtime.precision import use_float64
from ddre_cli.variational import thresholds
from ddre_cli.variational.adversarial_training import AdversarialTrainer, Reference
from ddre_cli.variational.autoregressive_flow import initialize_flow
from ddre_cli.variational.objectives import TrainingSettings
from ddre_cli.variational.preconditioner import TERM_COUNT, Preconditioner

LOG_Z = 3.0
TARGET = {"loc": 0.7, "scale": 0.8}
REFERENCE_SCALE = 1.5
HIDDEN_WIDTH = 16
NO_CONDITIONING = np.zeros((20_000, 0))


def compute_target_log_density(x, y):
    return LOG_Z + norm.logpdf(x[0], **TARGET)


def compute_reference_log_prob(x, y):
    return norm.logpdf(x[:, 0], scale=REFERENCE_SCALE)


@pytest.fixture
def trainer(rng, monkeypatch):
    """Its preconditioner is the identity."""
    monkeypatch.setattr(thresholds, "CRITIC_SCHEDULE", Schedule(500, 0.01))
    flow = initialize_flow(rng, Preconditioner(np.arange(1), np.zeros(1), np.ones(1), np.zeros((TERM_COUNT, 2, 1))))
    x = rng.normal(0, REFERENCE_SCALE, (len(NO_CONDITIONING), 1))
    reference = Reference(x, NO_CONDITIONING, Partial(compute_reference_log_prob))
    training = TrainingSettings(steps=600, batch_size=192, learning_rate=2e-3, hidden=(HIDDEN_WIDTH,))
    with use_float64():
        target = LogDensity.create(Partial(compute_target_log_density), Partial(jnp.add), np.ones(1, bool))
        yield AdversarialTrainer(flow, target, reference, training)


@pytest.fixture
def standard_normal_q(rng, trainer):
    """A generator whose output layers are zero, so that it returns its noise."""
    q = trainer.initialize_q(rng)
    for network in q.params:
        network.kernels[-1][:] = network.biases[-1][:] = 0
    q.params.placement.biases[-1][3::4] = 1  # the reflections
    return q


def test_critic_estimates_elbo(rng, trainer, standard_normal_q):
    critic = trainer.train_critic(rng, standard_normal_q)
    terms = trainer.sample_elbo_terms(rng, standard_normal_q, critic, NO_CONDITIONING)
    kl = np.log(TARGET["scale"]) + (1 + TARGET["loc"] ** 2) / (2 * TARGET["scale"] ** 2) - 0.5
    assert terms.mean() == pytest.approx(LOG_Z - kl, abs=0.03)


@pytest.mark.parametrize("contrast", ["prior", "adaptive"])
def test_generator_training_recovers_target(rng, trainer, contrast):
    if contrast == "adaptive":
        trainer = replace(trainer, reference=Reference(None, NO_CONDITIONING))
    q, elbo_curve = trainer.train_generator(rng, trainer.initialize_q(rng))
    assert stats.kstest(q.sample(rng, 20_000)[:, 0], stats.norm(**TARGET).cdf).statistic < 0.04
    assert elbo_curve[-1] == pytest.approx(LOG_Z, abs=0.05)


def test_adaptive_critic_estimates_entropy_of_warped_noise(rng, trainer, standard_normal_q):
    """The warp shifts and scales every branch's noise, which only the critic can show."""
    standard_normal_q.params.network.biases[-1].reshape(-1, 3)[:, 1:] = -2, -5
    x = standard_normal_q.sample(rng, 20_000)[:, 0]
    trainer = replace(trainer, reference=Reference(None, NO_CONDITIONING))
    critic = trainer.train_critic(rng, standard_normal_q)
    terms = trainer.sample_elbo_terms(rng, standard_normal_q, critic, NO_CONDITIONING)
    expected = LOG_Z + stats.norm(**TARGET).logpdf(x).mean() + stats.norm(scale=x.std()).entropy()
    assert x.mean() > 0.5 and terms.mean() == pytest.approx(expected, abs=0.03)


def test_critic_alone_trains_unequal_modes(rng, trainer):
    """Without a reference density, as under the joint contrast, the generator's gradient is the critic's."""
    x = rng.normal(rng.choice([-1.2, 1.2], (len(NO_CONDITIONING), 1), p=[0.25, 0.75]), 0.25)
    trainer = replace(trainer, reference=Reference(x, NO_CONDITIONING, None))
    q, _ = trainer.train_generator(rng, trainer.initialize_q(rng))
    assert stats.ks_2samp(q.sample(rng, 20_000)[:, 0], x[:, 0]).statistic < 0.06


def test_implicit_q_has_no_log_prob(standard_normal_q):
    with pytest.raises(TypeError, match="has no log_prob"):
        standard_normal_q.log_prob(np.zeros((1, 1)))
