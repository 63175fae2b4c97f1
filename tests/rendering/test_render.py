import importlib.util
import os
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from hsl_jax import UserError, load_config, load_policy, render_run
from hsl_jax.analysis.output_files import MANIFEST
from hsl_jax.analysis.style import PALETTE
from hsl_jax.render import main
from hsl_jax.rendering.animation import encode_animation
from hsl_jax.rendering.recording import record_episodes
from tests.envs.conftest import smac_double, starcraft_directory  # noqa: F401 (fixtures)
from tests.saved_runs import save_untrained
from tests.support import make_env, make_small_config

FIGURES = [
    f"a_{name}.{suffix}" for name in ("timeline", "skills", "effects") for suffix in ("png", "pdf")
]


def save_untrained_run(directory, *overrides):
    config = load_config(*overrides, "network.hidden=8", run_dir=directory / "un été")
    save_untrained(config)
    return config


def skip_without_module(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def contains_skill_color(path):
    """Checks only the rows between the heading and the legend."""
    with Image.open(path) as gif:
        pixels = np.asarray(gif.convert("RGB"), int)[30:-60, :, None]
    palette = [list(bytes.fromhex(color[1:])) for color in PALETTE]
    return (np.abs(pixels - palette).max(axis=-1) < 12).sum() > 50


def test_smax_render_writes_gif_and_skill_figures(tmp_path, capsys):
    config = save_untrained_run(tmp_path, "env.map=smacv2_5_units")
    out = tmp_path / "des images" / "a.gif"
    assert main([f"run_dir={config.run_dir}", f"out={out}", "episodes=2"]) == 0
    assert {path.name for path in out.parent.iterdir()} == {MANIFEST, "a.gif", *FIGURES}
    assert Image.open(out).n_frames > 10 and contains_skill_color(out)
    assert f"Wrote {out}" in capsys.readouterr().out


def test_render_replaces_only_its_own_unmodified_files(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **keys: None)
    config = make_small_config("Roles", "algo=hsl", run_dir=tmp_path / "run")
    save_untrained(config)
    out = tmp_path / os.fsdecode(b"caf\xe9") / "a.gif"
    arguments = [f"run_dir={config.run_dir}", f"out={out}", "episodes=1"]
    assert main(arguments) == main(arguments) == 0
    assert {path.name for path in out.parent.iterdir()} == {MANIFEST, *FIGURES}

    out.with_name("a_skills.pdf").write_text("edited")
    with pytest.raises(UserError, match=r"cannot overwrite a_skills\.pdf"):
        main(arguments)
    assert out.with_name("a_skills.pdf").read_text() == "edited"


def test_render_rejects_an_existing_animation(tmp_path):
    config = save_untrained_run(tmp_path, "env.map=3m", "algo=iql")
    (tmp_path / "a.gif").write_text("user file")
    with pytest.raises(UserError, match=r"cannot overwrite a\.gif"):
        render_run(config.run_dir, tmp_path / "a.gif")
    assert (tmp_path / "a.gif").read_text() == "user file"


def test_recorded_episodes_end_at_termination_or_timeout(tmp_path):
    config = make_small_config("Coin", "algo=iql", run_dir=tmp_path)
    save_untrained(config)
    states = []
    episodes = record_episodes(make_env(config), load_policy(tmp_path), range(8), states.append)
    assert {(episode.length, episode.won, episode.reward.sum()) for episode in episodes} == {
        (5, True, 5),
        (100, False, 100),
    }
    assert len(states) == len(episodes[0].frames.obs) == episodes[0].length + 1
    with pytest.raises(UserError, match="nothing to draw"):
        render_run(tmp_path, tmp_path / "a.gif")
    with pytest.raises(UserError, match="view=game requires a renderer"):
        render_run(tmp_path, tmp_path / "a.gif", view="game")


@pytest.mark.filterwarnings("ignore:os.fork")  # imageio's reader forks.
def test_mp4_decodes_to_the_input_frames(tmp_path):
    import imageio_ffmpeg

    path = tmp_path / "un été.mp4"
    images = [Image.new("RGB", (34, 18), color) for color in ("red", "blue")]
    path.write_bytes(encode_animation(images, 2, ".mp4"))
    header, *frames = imageio_ffmpeg.read_frames(str(path))
    assert header["size"] == (34, 18) and header["fps"] == 2
    assert [np.argmax(list(frame[:3])) for frame in frames] == [
        0,
        2,
        2,
        2,
        2,
    ]  # The last is repeated.


def test_invalid_arguments_raise_user_error(tmp_path):
    with pytest.raises(UserError, match=r"must end in \.gif or \.mp4"):
        main([f"run_dir={tmp_path}", "out=a.avi"])
    with pytest.raises(UserError, match="is not a run"):
        main([f"run_dir={tmp_path}"])


@pytest.mark.slow
def test_algorithm_without_skills_writes_only_the_animation(tmp_path):
    config = save_untrained_run(tmp_path, "env.map=3m", "algo=iql")
    assert render_run(config.run_dir, tmp_path / "a.mp4") == [tmp_path / "a.mp4"]


@pytest.mark.slow
@pytest.mark.usefixtures("smac_double")
def test_smac_render_writes_replay_file(tmp_path):
    config = save_untrained_run(tmp_path, "config=smac_5m_vs_6m")
    written = render_run(config.run_dir, tmp_path / "a.gif")
    assert [path.name for path in written if path.exists()] == ["a.SC2Replay", *FIGURES]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(
            "config=gobigger_3v3_thorn env.match_time_s=4", marks=skip_without_module("gobigger")
        ),
        pytest.param(
            "config=grf_counterattack_hard env.max_steps=10", marks=skip_without_module("gfootball")
        ),
    ],
)
def test_simulators_render_map_and_game_views(overrides, tmp_path):
    config = save_untrained_run(tmp_path, *overrides.split())
    assert len(render_run(config.run_dir, tmp_path / "a.gif")) == 1 + len(FIGURES)
    render_run(config.run_dir, tmp_path / "b.gif", view="game")
    map_view, game_view = (Image.open(tmp_path / name) for name in ("a.gif", "b.gif"))
    assert contains_skill_color(tmp_path / "a.gif")
    assert map_view.n_frames == game_view.n_frames > 2 and map_view.size != game_view.size


@pytest.mark.slow
@skip_without_module("gobigger")
def test_gobigger_trace_equals_sum_of_squared_radii(tmp_path):
    from hsl_jax.rendering.gobigger import GoBiggerScene

    config = save_untrained_run(tmp_path, "config=gobigger_3v3", "env.match_time_s=10", "algo=iql")
    with closing(make_env(config)) as env:
        (episode,) = record_episodes(env, load_policy(config.run_dir), range(1), lambda state: None)
    radii = 20 * episode.frames["state"][:, 2 : 3 * 16 * 3 : 3].astype(float)
    np.testing.assert_allclose(
        GoBiggerScene(env).compute_trace(episode), (radii**2).sum(axis=1), rtol=0.01
    )
