"""Decides from sampled rewards whether a task is cooperative. Imported by workers: no JAX.

Axes: P pairs of random episodes that share a seed, T steps, N agents.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from hsl_jax.errors import UserError

type PairedRewards = Float[np.ndarray, "P 2 T N"]
"""Each agent's rewards, which are zero after the end of an episode."""

WINDOW_STEPS = 25
Z_THRESHOLD = 4.0
"""Independent rewards give z < -4 with a probability below exp(-4^2 / 2), by Hoeffding's bound."""
CORRELATION_THRESHOLD = 0.1
"""Weaker correlations are ignored: teammates with individual rewards also contend for them."""


def validate_cooperative(
    task: str, agents: Sequence[object], batches: Iterable[PairedRewards]
) -> None:
    """Raises UserError if the rewards are zero-sum, or if two agents' rewards are opposed.

    Stops reading `batches` once the rewards of all agents are known to be aligned.
    """
    correlations = np.zeros((0, len(agents), len(agents)))
    has_reward = has_team_reward = False
    advice = "To train on a team objective, give every agent the same reward."
    for rewards in batches:
        if not np.isfinite(rewards).all():
            raise UserError(f"'{task}' returned a reward that is not finite.")
        has_reward |= bool(rewards.any())
        has_team_reward |= bool((abs(rewards.sum(-1)) > 1e-6 * abs(rewards).sum(-1)).any())
        correlations = np.concatenate([correlations, compute_correlations(rewards)])
        total = correlations.sum(0)
        z_scores = total / np.maximum(np.linalg.norm(correlations, axis=0), 1e-12)
        mean = total / np.maximum(np.count_nonzero(correlations, axis=0), 1)
        is_opposed = (z_scores < -Z_THRESHOLD) & (mean < -CORRELATION_THRESHOLD)
        if is_opposed.any():
            first, second = np.argwhere(is_opposed)[0].tolist()
            raise UserError(
                f"'{task}' is not cooperative: the rewards of '{agents[first]}' and "
                f"'{agents[second]}' have correlation {mean[first, second]:.2f} under random "
                f"actions. {advice}"
            )
        is_shared = has_reward and (rewards == rewards[..., :1]).all()
        if is_shared or (z_scores > Z_THRESHOLD).all():
            break
    if has_reward and not has_team_reward:
        raise UserError(f"'{task}' is not cooperative: its rewards sum to zero. {advice}")


def compute_correlations(rewards: PairedRewards) -> Float[np.ndarray, "windows N N"]:
    """The cosine similarity of e_i and e_j in each window of steps, or 0 if either is zero.

    d_i(t) = r_i(t) - r'_i(t) is the part of agent i's reward that the actions cause, as both
    episodes have the same seed. e_i(t) = d_i(t) - d_i(t - 1) removes most autocorrelation.
    """
    increments = np.diff(rewards[:, 0] - rewards[:, 1], axis=1, prepend=0).astype(float)
    increments = np.pad(increments, ((0, 0), (0, -increments.shape[1] % WINDOW_STEPS), (0, 0)))
    windows = increments.reshape(-1, WINDOW_STEPS, rewards.shape[-1])
    windows /= np.maximum(np.linalg.norm(windows, axis=1, keepdims=True), 1e-12)
    return windows.mT @ windows
