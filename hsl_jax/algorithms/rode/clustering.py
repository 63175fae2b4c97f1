"""Groups actions into RODE's roles, with fixed shapes so that it runs compiled and per seed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

RESTART_COUNT = 10
ITERATION_COUNT = 20


def fit_k_means(
    key: Key[Array, ""], points: Float[Array, "A E"], cluster_count: int
) -> Int[Array, " A"]:
    """Each point's cluster, by Lloyd's algorithm: the lowest inertia of several k-means++ runs."""
    clusters = jnp.arange(cluster_count)

    def compute_distances(centres: Float[Array, "K E"]) -> Float[Array, "A K"]:
        return jnp.sum((points[:, None] - centres) ** 2, axis=-1)

    def update_centres(_: int, centres: Float[Array, "K E"]) -> Float[Array, "K E"]:
        members = compute_distances(centres).argmin(axis=-1) == clusters[:, None]
        return jnp.where(
            members.any(axis=-1, keepdims=True), compute_centroids(members, points), centres
        )

    def fit_once(noise: Float[Array, "K A"]) -> Float[Array, "A K"]:
        def add_centre(index: Array, centres: Float[Array, "K E"]) -> Float[Array, "K E"]:
            # Gumbel-max draws a point in proportion to its squared distance from earlier centres.
            nearest = compute_distances(centres).min(
                axis=-1, where=clusters < index, initial=jnp.inf
            )
            return centres.at[index].set(points[jnp.argmax(jnp.log(nearest) + noise[index])])

        initial_centres = jnp.tile(points[noise[0].argmax()], (cluster_count, 1))
        centres = jax.lax.fori_loop(1, cluster_count, add_centre, initial_centres)
        return compute_distances(jax.lax.fori_loop(0, ITERATION_COUNT, update_centres, centres))

    distances = jax.vmap(fit_once)(
        jax.random.gumbel(key, (RESTART_COUNT, cluster_count, len(points)))
    )
    return distances[distances.min(axis=-1).sum(axis=-1).argmin()].argmin(axis=-1)


def compute_centroids(
    members: Bool[Array, "K A"], points: Float[Array, "A E"]
) -> Float[Array, "K E"]:
    """The mean of each group's points."""
    total = jnp.sum(members[..., None] * points, axis=-2)
    return total / jnp.maximum(members.sum(axis=-1, keepdims=True), 1)


def build_action_spaces(
    cluster: Int[Array, " A"],
    cluster_count: int,
    basic_actions: Sequence[int],
    idle_actions: Sequence[int],
) -> tuple[Bool[Array, "K A"], Bool[Array, " K"]]:
    """Each cluster's actions as a role, and whether that role is in use.

    A cluster's size excludes `idle_actions`. Below size 2 it forms no role, and its actions are
    added to all roles. A pair of basic actions, such as two moves, is a role as it is. Any other
    cluster gains the basic actions. An unused role is unrestricted; if all are, the first is used.
    """
    basic = np.isin(np.arange(len(cluster)), basic_actions)
    members = cluster == jnp.arange(cluster_count)[:, None]
    counted = members & ~np.isin(np.arange(len(cluster)), idle_actions)
    size = counted.sum(axis=-1, keepdims=True)
    unassigned = jnp.any(members & (size < 2), axis=0)
    basic_pair = (size == 2) & ~jnp.any(counted & ~basic, axis=-1, keepdims=True)
    spaces = members | unassigned | (basic & ~basic_pair) | (size < 2)
    in_use = size[:, 0] >= 2
    return spaces, in_use | (~in_use.any() & (jnp.arange(cluster_count) == 0))
