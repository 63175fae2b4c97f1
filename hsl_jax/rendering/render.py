"""Records a run's policy and writes its animation and figures, for `python -m hsl_jax.render`."""

import pkgutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.analysis.naming import get_algorithm_title
from hsl_jax.analysis.output_files import validate_outputs, write_outputs
from hsl_jax.analysis.style import (
    FIGURE_FORMATS,
    encode_figure,
    format_task_title,
    get_colors,
    use_paper_style,
)
from hsl_jax.config.load import validate_settings
from hsl_jax.config.schema import DeviceSettings
from hsl_jax.envs.base import Environment, EnvState
from hsl_jax.errors import UserError
from hsl_jax.inference.policy import Policy, SavedPolicies
from hsl_jax.rendering.animation import compose_frame, draw_legend, encode_animation
from hsl_jax.rendering.recording import RecordedEpisode, record_episodes
from hsl_jax.rendering.scene import LegendEntry, MapScene, Scene
from hsl_jax.rendering.settings import RenderSettings
from hsl_jax.rendering.skill_effects import count_skill_effects
from hsl_jax.rendering.skills import count_usage, plot_effects, plot_timeline, plot_usage
from hsl_jax.runtime.optional_dependencies import require_extra
from hsl_jax.runtime.progress import log_message
from hsl_jax.training.devices import start_jax

SCENES = {
    "smax": "hsl_jax.rendering.smax.SmaxScene",
    "pacmen": "hsl_jax.rendering.pacmen.PacMenScene",
    "grf": "hsl_jax.rendering.football.FootballScene",
    "gobigger": "hsl_jax.rendering.gobigger.GoBiggerScene",
    "jax_gobigger": "hsl_jax.rendering.gobigger.GoBiggerScene",
    "smac": "hsl_jax.rendering.scene.SmacScene",
}
SUMMARY_EPISODE_COUNT = 32
SNAPSHOT_FRACTIONS = (0.2, 0.5, 0.8)
REPLAY_SUFFIX = ".SC2Replay"

type DrawFunction = Callable[[float], Image.Image]
"""Maps a time in the episode to its image."""


class Recording(NamedTuple):
    episodes: list[RecordedEpisode]
    simulator_images: list[Image.Image]
    """The simulator's own images of the first episode; empty if the scene draws it."""
    replay: bytes | None


def render_run(run_dir: str | Path, out: str | Path = "episode.gif", **keys: Any) -> list[Path]:
    """Writes an animation or a replay, and figures of any skills. Returns the files' paths."""
    settings = validate_settings(RenderSettings, {"run_dir": str(run_dir), "out": str(out), **keys})
    path = Path(settings.out).expanduser()
    if path.suffix.lower() == ".mp4":
        require_extra("imageio_ffmpeg", "video", "MP4")
    start_jax(DeviceSettings())
    saved = SavedPolicies(run_dir, settings.checkpoint)
    config = saved.config
    task_title = format_task_title(config.env.name, config.env.label)
    title = escape_unprintable(f"{get_algorithm_title(config.algo)} on {task_title}")
    with saved.open_environment() as env:
        scene = make_scene(env)
        if settings.view == "game" and not _has_renderer(env):
            raise UserError(f"view=game requires a renderer, and env={config.env.label} has none.")
        policy = saved.load_policy(settings.seed)
        validate_outputs(path.parent, _list_output_names(env, scene, policy, path))
        log_message(f"Recording {title}, seed {policy.seed}, at step {policy.training_step:,}...")
        recording = _record_policy(env, scene, policy, settings)

    noun = "role" if config.algo.name == "rode" else "skill"
    palette = get_colors(max(policy.num_skills, 1))
    skill_colors = {f"{noun} {skill}": palette[skill] for skill in range(policy.num_skills)}
    episode = recording.episodes[0]
    draw, legend = _make_draw_function(scene, recording, skill_colors or {"agent": palette[0]})
    files: dict[str, bytes] = {}
    if recording.replay is not None:
        files[path.stem + REPLAY_SUFFIX] = recording.replay
    if draw is not None:
        outcome = "won" if episode.won else "not won" if env.spec.has_wins else "end"
        frames = _compose_frames(scene, episode, draw, legend, title, outcome)
        frame_rate = scene.steps_per_second * scene.frames_per_step * settings.speed
        files[path.name] = encode_animation(frames, frame_rate, path.suffix)
    if not files:
        log_message(f"env={config.env.label} has no renderer, so there is no animation.")

    if skill_colors:
        steps = sorted({int(fraction * episode.length) for fraction in SNAPSHOT_FRACTIONS})
        snapshots = {step: draw(step) for step in steps} if draw else {}
        usage = count_usage(scene, recording.episodes, len(skill_colors))
        count = len(recording.episodes)
        usage_title = f"{title}: each {noun} over {count} episode{'s' * (count > 1)}"
        with use_paper_style():
            figure = plot_timeline(scene, episode, skill_colors, snapshots, title)
            files |= encode_figure(figure, f"{path.stem}_timeline")
            figure = plot_usage(usage, scene.behaviours, skill_colors, usage_title)
            files |= encode_figure(figure, f"{path.stem}_skills")
            effects = count_skill_effects(scene, recording.episodes)
            figure = plot_effects(
                effects, skill_colors, f"{title}: every {noun} in the same states"
            )
            files |= encode_figure(figure, f"{path.stem}_effects")
    return write_outputs(path.parent, files)


def make_scene(env: Environment) -> Scene:
    return pkgutil.resolve_name(SCENES.get(env.settings.name, f"{__name__}.Scene"))(env)


def _list_output_names(env: Any, scene: Scene, policy: Policy, path: Path) -> list[str]:
    """The files that `render_run` will write, so that a conflict is reported before recording."""
    names = [path.stem + REPLAY_SUFFIX] if _has_replay(env) else []
    if isinstance(scene, MapScene) or _has_renderer(env):
        names.append(path.name)
    for figure in ("timeline", "skills", "effects") if policy.num_skills else ():
        names += [f"{path.stem}_{figure}.{suffix}" for suffix in FIGURE_FORMATS]
    if not names:
        raise UserError(
            f"nothing to draw: env={env.settings.label} has no renderer, "
            f"and algo={policy.config.algo.label} has no skills."
        )
    return names


def _record_policy(env: Any, scene: Scene, policy: Policy, settings: RenderSettings) -> Recording:
    uses_renderer = _has_renderer(env) and (
        settings.view == "game" or not isinstance(scene, MapScene)
    )
    images: list[Image.Image] = []
    last_state: EnvState = None

    def capture_state(state: EnvState) -> None:
        nonlocal last_state
        last_state = state
        if uses_renderer:
            images.append(Image.fromarray(env.render(np.asarray(state)[0])))

    default_count = 1 if env.on_host else SUMMARY_EPISODE_COUNT
    count = (settings.episodes or default_count) if policy.num_skills else 1
    episode_seeds = range(settings.episode, settings.episode + count)
    episodes = record_episodes(env, policy, episode_seeds, capture_state)
    if not _has_replay(env):
        return Recording(episodes, images, None)
    with tempfile.TemporaryDirectory() as directory:  # StarCraft II chooses the file's name.
        replay_path = env.save_replay(np.asarray(last_state)[0], Path(directory))
        return Recording(episodes, images, replay_path.read_bytes())


def _has_replay(env: Any) -> bool:
    return env.settings.name == "smac"


def _has_renderer(env: Environment) -> bool:
    from hsl_jax.envs.host.simulators.base import Simulator

    simulator = getattr(env, "simulator", None)
    return simulator is not None and pkgutil.resolve_name(simulator).render is not Simulator.render


def _make_draw_function(
    scene: Scene, recording: Recording, colors: Mapping[str, str]
) -> tuple[DrawFunction | None, list[LegendEntry]]:
    """The function that draws the first episode, if it can be drawn, and its legend."""
    if recording.simulator_images:
        return (lambda time: recording.simulator_images[int(time)]), []
    if not isinstance(scene, MapScene):
        return None, []
    episode, palette = recording.episodes[0], list(colors.values())

    def draw_image(time: float) -> Image.Image:
        skills = episode.skill[min(int(time), episode.length - 1)]
        return scene.draw_image(episode, time, [palette[skill] for skill in skills])

    return draw_image, [
        *(LegendEntry(*item) for item in colors.items()),
        *scene.get_legend(episode),
    ]


def _compose_frames(
    scene: Scene,
    episode: RecordedEpisode,
    draw: DrawFunction,
    legend_entries: Sequence[LegendEntry],
    title: str,
    outcome: str,
) -> list[Image.Image]:
    legend = draw_legend(legend_entries, draw(0).width)
    times = np.arange(episode.length * scene.frames_per_step) / scene.frames_per_step
    statuses = {time: f"step {int(time)}" for time in times.tolist()}
    statuses[episode.length] = f"step {episode.length}: {outcome}"
    return [compose_frame(draw(time), title, status, legend) for time, status in statuses.items()]
