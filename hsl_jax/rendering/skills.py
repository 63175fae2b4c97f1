"""The figures of skill timelines, usage and effects. Plot them inside `use_paper_style`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from hsl_jax.analysis.style import PAGE_WIDTH
from hsl_jax.rendering.canvas import FOREGROUND
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import Scene
from hsl_jax.rendering.skill_effects import SkillEffects

type SkillColors = Mapping[str, str]
"""Each skill's name and colour, in order."""
DEAD_COLOR = "#ececec"
MAX_PANELS, PANELS_PER_ROW = 12, 3


class SkillUsage(NamedTuple):
    """Counts of the steps that living agents took."""

    by_group: dict[str, Int[np.ndarray, " K"]]
    """For each unit type, or each agent where all are of one type."""
    by_behaviour: Int[np.ndarray, "K behaviours"]


def count_usage(scene: Scene, episodes: Sequence[RecordedEpisode], skill_count: int) -> SkillUsage:
    types = [scene.get_unit_types(episode) or [] for episode in episodes]
    has_mixed_types = len({name for names in types for name in names}) > 1
    usage = SkillUsage({}, np.zeros((skill_count, len(scene.behaviours)), int))
    for episode, names in zip(episodes, types, strict=True):
        alive = episode.alive
        np.add.at(
            usage.by_behaviour, (episode.skill[alive], scene.classify_actions(episode)[alive]), 1
        )
        for agent, alive_steps in enumerate(alive.T):
            group = names[agent] if has_mixed_types else f"agent {agent}"
            counts = np.bincount(episode.skill[alive_steps, agent], minlength=skill_count)
            usage.by_group[group] = usage.by_group.get(group, 0) + counts
    return usage


def plot_timeline(
    scene: Scene,
    episode: RecordedEpisode,
    skill_colors: SkillColors,
    snapshots: Mapping[int, Image.Image],
    title: str,
) -> Figure:
    """Three rows: snapshots, each agent's skill at every step, and the scene's trace."""
    agent_count = episode.skill.shape[1]
    heights = [min(0.14 * agent_count + 0.25, 4), 0.7]
    aspect_ratio = next((snapshot.height / snapshot.width for snapshot in snapshots.values()), 0)
    upper_height = aspect_ratio * PAGE_WIDTH / max(len(snapshots), 1) + 0.3 * bool(snapshots)
    figure = Figure(figsize=(PAGE_WIDTH, upper_height + sum(heights) + 1.05))
    figure.suptitle(title)
    lower = (
        _plot_snapshots(figure, snapshots, upper_height, sum(heights) + 0.6)
        if snapshots
        else figure
    )
    skill_axes, trace_axes = lower.subplots(2, sharex=True, height_ratios=heights)

    palette = list(skill_colors.values())
    for agent in range(agent_count):
        active_skill = np.where(episode.alive[:, agent], episode.skill[:, agent], -1)
        edges = [0, *(np.flatnonzero(np.diff(active_skill)) + 1), episode.length]
        fills = [
            DEAD_COLOR if active_skill[start] < 0 else palette[active_skill[start]]
            for start in edges[:-1]
        ]
        spans = list(zip(edges, np.diff(edges), strict=False))
        skill_axes.broken_barh(spans, (agent - 0.42, 0.84), facecolors=fills, linewidth=0)
    types = scene.get_unit_types(episode) or ["agent"] * agent_count
    skill_axes.set_yticks(
        range(agent_count), [f"{name} {agent}" for agent, name in enumerate(types)]
    )
    skill_axes.set(xlim=(0, episode.length), ylim=(agent_count - 0.4, -0.6))
    skill_axes.tick_params(axis="y", length=0, labelsize=min(8, 250 / agent_count))

    trace_axes.plot(scene.compute_trace(episode), color=FOREGROUND)
    trace_axes.set(xlabel="Step", ylabel=scene.trace_label)
    trace_axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    trace_axes.grid(axis="y")
    for step in snapshots:
        for axes in (skill_axes, trace_axes):
            axes.axvline(step, color=FOREGROUND, linestyle=":", linewidth=0.9)
    entries = dict(skill_colors) | ({} if episode.alive.all() else {"dead": DEAD_COLOR})
    handles = [Patch(color=color) for color in entries.values()]
    figure.legend(handles, list(entries), loc="outside lower center", ncols=min(len(entries), 7))
    return figure


def plot_usage(
    usage: SkillUsage, behaviours: Sequence[str], skill_colors: SkillColors, title: str
) -> Figure:
    """Skill frequencies by unit type or agent, and behaviour frequencies by skill."""
    row_count = max(len(usage.by_group), len(skill_colors))
    figure = Figure(figsize=(PAGE_WIDTH, min(0.26 * row_count, 8) + 1.5))
    figure.suptitle(title)
    group_axes, behaviour_axes = figure.subplots(1, 2)

    counts = np.array(list(usage.by_group.values()))
    percentages = _to_percentages(counts)
    for skill, (name, color) in enumerate(skill_colors.items()):
        left = percentages[:, :skill].sum(axis=1)
        bars = group_axes.barh(
            list(usage.by_group), percentages[:, skill], left=left, color=color, label=name
        )
        labels = [
            f"{percentage:.0f}" if percentage >= 8 else "" for percentage in percentages[:, skill]
        ]
        group_axes.bar_label(bars, labels, label_type="center", color="white", fontweight="bold")
    group_axes.set(title="Who uses it", xlabel="Share of their steps (%)", xlim=(0, 100))
    group_axes.set_ylim(len(percentages) - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=min(len(skill_colors), 7))

    totals = _to_percentages(counts.sum(axis=0))
    names = [
        f"{name} ({total:.1f}%)" if total else f"{name} (unused)"
        for name, total in zip(skill_colors, totals, strict=True)
    ]
    observed = usage.by_behaviour.any(axis=0)
    _plot_heatmap(
        behaviour_axes,
        _to_percentages(usage.by_behaviour[:, observed]),
        names,
        np.array(behaviours)[observed].tolist(),
    )
    behaviour_axes.set(title="What it does", xlabel="Share of its steps (%)")
    return figure


def plot_effects(effects: SkillEffects, skill_colors: SkillColors, title: str) -> Figure:
    """For each unit type, the behaviour frequencies of every skill in that type's states."""
    groups = list(effects.behaviour_counts)[:MAX_PANELS]
    observed = np.sum(list(effects.behaviour_counts.values()), axis=(0, 1)) > 0
    column_count = min(len(groups), PANELS_PER_ROW if observed.sum() <= 6 else 1)
    row_count = -(-len(groups) // column_count)
    panel_height = min(0.22 * len(skill_colors), 4) + 0.9
    figure = Figure(figsize=(PAGE_WIDTH, row_count * panel_height + 0.55))
    figure.suptitle(title)
    figure.supxlabel("Share of the steps (%)", fontsize="medium")
    for index, group in enumerate(groups):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        percentages = _to_percentages(effects.behaviour_counts[group][:, observed])
        behaviours = np.array(effects.behaviours)[observed].tolist()
        _plot_heatmap(axes, percentages, list(skill_colors), behaviours, 32 // column_count)
        axes.tick_params(labelleft=index % column_count == 0)
        axes.set_title(group)
    return figure


def _plot_snapshots(
    figure: Figure, snapshots: Mapping[int, Image.Image], upper_height: float, lower_height: float
) -> SubFigure:
    """Draws the snapshots in an upper subfigure, and returns the lower subfigure."""
    heights = [upper_height, lower_height]
    upper, lower = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    row = upper.subplots(1, len(snapshots), squeeze=False)[0]
    for axes, (step, snapshot) in zip(row, snapshots.items(), strict=True):
        axes.imshow(snapshot)
        axes.set_title(f"Step {step}", fontsize=8)
        axes.set_axis_off()
    return lower


def _plot_heatmap(
    axes: Axes,
    percentages: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    max_label_characters: int = 32,
) -> None:
    axes.pcolormesh(percentages, cmap="Greys", vmin=0, vmax=120, edgecolors="white", linewidth=1)
    for (row, column), percentage in np.ndenumerate(percentages):
        if percentages[row].any() and len(columns) <= 12:
            color = "white" if percentage > 65 else FOREGROUND
            axes.text(
                column + 0.5, row + 0.5, f"{percentage:.0f}", color=color, ha="center", va="center"
            )
    has_long_labels = sum(map(len, columns)) > max_label_characters
    label_style = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if has_long_labels else {}
    )
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, **label_style)  # type: ignore[arg-type]
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _to_percentages(counts: Int[np.ndarray, "*rows columns"]) -> np.ndarray:
    return 100 * counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
