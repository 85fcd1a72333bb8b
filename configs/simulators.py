"""The simulators of the bundled examples."""

import numpy as np


def simulate_epidemic(rng, transmission, recovery):
    """Return the new cases in each of 12 weeks, in a town of 2,000 people of whom 10 start infected."""
    susceptible = 1990
    infected = 10
    cases = []
    for _ in range(12):
        cases.append(rng.binomial(susceptible, -np.expm1(-transmission * infected / 2000)))
        susceptible -= cases[-1]
        infected += cases[-1] - rng.binomial(infected, recovery)
    return {"cases": cases}


def simulate_two_moons(key, theta):
    """Return a point whose posterior is two crescents (Greenberg et al. 2019). JAX compiles this one."""
    import jax
    import jax.numpy as jnp

    angle_key, radius_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, minval=-jnp.pi / 2, maxval=jnp.pi / 2)
    radius = 0.1 + 0.01 * jax.random.normal(radius_key)
    offset = jnp.array([-jnp.abs(theta[0] + theta[1]), theta[1] - theta[0]]) / jnp.sqrt(2)
    return offset + jnp.array([radius * jnp.cos(angle) + 0.25, radius * jnp.sin(angle)])
