"""Selection of blocks of regression terms, and a prior variance for each, by the marginal likelihood.

This is Tipping and Faul's (2003) fast sparse Bayesian learning on a quadratic log likelihood. It is extended to blocks,
with an entry penalty for the number of candidates that a block was selected from.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_PRIOR_VARIANCE = 400.0  # keeps the coefficients finite when the samples are separable
VARIANCE_GRID = np.geomspace(1e-5, MAX_PRIOR_VARIANCE, 40)[:, None]
MIN_GAIN = 0.05  # nats
MAX_MOVES = 80
MAX_RESTARTS = 4


class Regression(NamedTuple):
    """The log likelihood moment·β - β·gram·β/2. Blocks are consecutive terms, and the first is the intercept."""

    gram: Float[np.ndarray, "terms terms"]
    moment: Float[np.ndarray, "terms"]
    block_sizes: Int[np.ndarray, "blocks"]
    penalties: Float[np.ndarray, "blocks"]
    max_terms: int


class Selection(NamedTuple):
    """The selected blocks and their coefficients."""

    prior_variances: Float[np.ndarray, "blocks"]  # zero excludes a block
    log_bayes_factors: Float[np.ndarray, "blocks"]  # of each block, given the others
    coefficients: Float[np.ndarray, "terms"]  # the posterior mean
    penalized_score: float  # the log marginal likelihood, less the penalties


class _Posterior(NamedTuple):
    """The posterior of the active terms, and each term's information and score given every other term."""

    active: Int[np.ndarray, "active"]
    prior_variances: Float[np.ndarray, "active"]
    mean: Float[np.ndarray, "active"]
    covariance: Float[np.ndarray, "active active"]
    projection: Float[np.ndarray, "terms active"]
    information: Float[np.ndarray, "terms"]
    score: Float[np.ndarray, "terms"]


def _compute_log_bayes_factor(
    variance: Float[np.ndarray, "*#shape"],
    information: Float[np.ndarray, "*#shape"],
    score: Float[np.ndarray, "*#shape"],
) -> Float[np.ndarray, "*shape"]:
    """Compare a coefficient that has a Gaussian prior of this `variance` with one that is zero."""
    return (score**2 * variance / (1 + variance * information) - np.log1p(variance * information)) / 2


def _optimize_single_terms(
    information: Float[np.ndarray, "*shape"], score: Float[np.ndarray, "*shape"]
) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
    """Return each term's optimal prior variance, and its log Bayes factor."""
    information = np.maximum(information, 1e-9)
    variance = np.clip((score**2 - information) / information**2, 1e-9, MAX_PRIOR_VARIANCE)
    return variance, _compute_log_bayes_factor(variance, information, score)


def _compute_posterior(problem: Regression, variances: Float[np.ndarray, "blocks"]) -> _Posterior:
    gram = problem.gram
    prior = np.repeat(variances, problem.block_sizes)
    active = np.flatnonzero(prior)
    covariance = np.linalg.inv(gram[np.ix_(active, active)] + np.diag(1 / prior[active]))
    mean = covariance @ problem.moment[active]
    projection = gram[:, active] @ covariance
    information = np.diag(gram) - np.sum(projection * gram[:, active], axis=1)
    score = problem.moment - gram[:, active] @ mean
    information[active] = 1 / np.diag(covariance) - 1 / prior[active]
    score[active] = mean / np.diag(covariance)
    return _Posterior(active, prior[active], mean, covariance, projection, information, score)


def _evaluate_block(
    gram: Float[np.ndarray, "terms terms"], posterior: _Posterior, terms: slice, variance: float
) -> Float[np.ndarray, "variances"]:
    """Return a block's log Bayes factor at each variance of the grid, and then at its current `variance`."""
    size = terms.stop - terms.start
    if variance:
        within = slice(first := np.searchsorted(posterior.active, terms.start), first + size)
        precision = np.linalg.inv(posterior.covariance[within, within])
        information = precision - np.eye(size) / variance
        score = precision @ posterior.mean[within]
    else:
        information = gram[terms, terms] - posterior.projection[terms] @ gram[posterior.active, terms]
        score = posterior.score[terms]
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    variances = np.vstack([VARIANCE_GRID, variance])
    return _compute_log_bayes_factor(variances, eigenvalues.clip(1e-9), score @ eigenvectors).sum(axis=1)


def _evaluate_swaps(
    posterior: _Posterior, removed_terms: Int[np.ndarray, "removed"], added_terms: Int[np.ndarray, "added"]
) -> tuple[Float[np.ndarray, "added removed"], Float[np.ndarray, "added removed"]]:
    """Return the optimal variance and log Bayes factor of each added term, once each removed term is gone."""
    removed = np.searchsorted(posterior.active, removed_terms)
    added = added_terms[:, None]
    variance = np.diag(posterior.covariance)[removed]
    slope = posterior.projection[added, removed] / variance
    information = posterior.information[added] + slope**2 * variance
    return _optimize_single_terms(information, posterior.score[added] + slope * posterior.mean[removed])


def _search_greedily(problem: Regression, variances: Float[np.ndarray, "blocks"]) -> Selection:
    """Add, remove, retune or swap one block at a time while the penalized score increases."""
    gram, moment, sizes, penalties, max_terms = problem
    starts = np.cumsum(sizes) - sizes
    variances = variances.copy()
    for move in range(MAX_MOVES + 1):
        posterior = _compute_posterior(problem, variances)
        information = posterior.information[starts]
        best_variances, best_factors = _optimize_single_terms(information, posterior.score[starts])
        current_factors = _compute_log_bayes_factor(variances, information.clip(1e-9), posterior.score[starts])
        for block in np.flatnonzero((sizes > 1) & np.isfinite(penalties)):
            terms = slice(starts[block], starts[block] + sizes[block])
            factors = _evaluate_block(gram, posterior, terms, variances[block])
            best_variances[block] = VARIANCE_GRID[factors[:-1].argmax(), 0]
            best_factors[block] = factors[:-1].max()
            current_factors[block] = factors[-1]
        is_allowed = (variances > 0) | (len(posterior.active) + sizes <= max_terms)
        best_scores = np.where(is_allowed, best_factors - penalties, -np.inf)
        current_scores = np.where(variances > 0, current_factors - penalties, 0)
        gains = np.nan_to_num(np.maximum(best_scores, 0) - current_scores)
        gains[0] = 0  # the intercept is fixed
        if move == MAX_MOVES:
            break
        if gains[block := gains.argmax()] > MIN_GAIN:
            variances[block] = best_variances[block] if best_scores[block] > 0 else 0
            continue
        removable, addable = (np.flatnonzero((sizes == 1) & side) for side in (variances > 0, variances == 0))
        swap_variances, swap_factors = _evaluate_swaps(posterior, starts[removable], starts[addable])
        gains = np.where(removable > 0, swap_factors - penalties[addable, None] - current_scores[removable], 0)
        if not gains.max(initial=0) > MIN_GAIN:
            break
        added, removed = np.unravel_index(gains.argmax(), gains.shape)
        variances[removable[removed]] = 0
        variances[addable[added]] = swap_variances[added, removed]
    coefficients = np.zeros(len(moment))
    coefficients[posterior.active] = posterior.mean
    log_volume_ratio = np.linalg.slogdet(posterior.covariance)[1] - np.log(posterior.prior_variances).sum()
    log_evidence = (posterior.mean @ moment[posterior.active] + log_volume_ratio) / 2
    return Selection(variances, current_factors, coefficients, log_evidence - penalties[variances > 0].sum())


def select_blocks(problem: Regression, variances: Float[np.ndarray, "blocks"]) -> Selection:
    """Maximize the penalized marginal likelihood of `problem`, starting from the prior `variances`.

    A large block can mask a few terms that would score higher, so the search is repeated without each large block.
    """
    best = _search_greedily(problem, variances)
    for block in np.flatnonzero((problem.block_sizes > 1) & (best.prior_variances > 0))[:MAX_RESTARTS]:
        is_other = np.arange(len(variances)) != block
        restricted = problem._replace(penalties=np.where(is_other, problem.penalties, np.inf))
        candidate = _search_greedily(restricted, best.prior_variances * is_other)
        best = max(best, candidate, key=lambda selection: selection.penalized_score)
    return best
