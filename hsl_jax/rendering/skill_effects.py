"""Counts what every skill would do in the same states, which isolates the skill's effect.

The steps at which a skill was selected differ in unit type and situation from those of another
skill, so the behaviour observed under each skill confounds the skill with both.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import Scene


class SkillEffects(NamedTuple):
    """Counts of living agents' steps, by unit type, or by agent if the scene has no types."""

    behaviours: Sequence[str]
    skill_counts: dict[str, Int[np.ndarray, " K"]]
    """The steps at which each skill was selected."""
    behaviour_counts: dict[str, Int[np.ndarray, "K behaviours"]]
    """Each skill's behaviour at all the steps, whichever skill was selected."""
    changed_action_count: int
    """The pairs of a step and a skill whose action differs from the action taken."""


def count_skill_effects(scene: Scene, episodes: Iterable[RecordedEpisode]) -> SkillEffects:
    skill_counts: dict[str, np.ndarray] = {}
    behaviour_counts: dict[str, np.ndarray] = {}
    changed_action_count, behaviour_count = 0, len(scene.behaviours)
    for episode in episodes:
        assert episode.skill_actions is not None
        actions, alive = np.moveaxis(episode.skill_actions, -1, 0), episode.alive
        skill_count = len(actions)
        changed_action_count += int(np.sum((actions != episode.action) & alive))
        behaviours = np.stack([scene.classify_actions(episode._replace(action=a)) for a in actions])
        pairs = np.arange(skill_count)[:, None, None] * behaviour_count + behaviours
        groups = scene.get_unit_types(episode) or [f"agent {i}" for i in range(alive.shape[1])]
        for group in dict.fromkeys(groups):
            mask = alive & (np.array(groups) == group)
            counts = np.bincount(episode.skill[mask], minlength=skill_count)
            skill_counts[group] = skill_counts.get(group, 0) + counts
            counts = np.bincount(pairs[:, mask].ravel(), minlength=skill_count * behaviour_count)
            behaviour_counts[group] = behaviour_counts.get(group, 0) + counts.reshape(
                skill_count, -1
            )
    return SkillEffects(scene.behaviours, skill_counts, behaviour_counts, changed_action_count)
