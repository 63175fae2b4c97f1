import pytest

from hsl_jax import UserError, load_config
from hsl_jax.config.experiment_id import diff_configs, get_run_directory
from hsl_jax.config.layers import list_choices
from hsl_jax.config.load import format_yaml
from hsl_jax.registry import ALGORITHMS

# skills, beta_s, beta_m, alpha_1, alpha_2 (Table 2), the cosine scale and the anneal (B.2).
PAPER = {
    "mmm2": (4, 0.01, 0.1, 1, -0.1, 1, 50_000),
    "3s5z_vs_3s6z": (4, 0.01, 0.01, 1, -0.1, 1, 500_000),
    "27m_vs_30m": (3, 0.01, 0.1, 1, -0.1, 1, 50_000),
    "corridor": (3, 0.01, 1, 1, 0.1, 1, 50_000),
    "6h_vs_8z": (3, 0.01, 0.1, 1, -0.1, 1, 500_000),
    "5m_vs_6m": (3, 0.01, 0.1, 1, -0.1, 1, 50_000),
    "3_vs_1_with_keeper": (3, 0.1, 1, 1, 1, 0.1, 50_000),
    "counterattack_hard": (4, 0.1, 0.1, 1, 0.1, 0.1, 50_000),
    "corner": (5, 0.1, 1, 1, 0.01, 0.1, 50_000),
    "3v3": (3, 0.1, 1, 0.1, 1, 0.1, 500_000),
    "3v3_thorn": (3, 0.1, 1, 0.1, 0.1, 0.1, 500_000),
}


def get_task_name(preset):
    return preset.removeprefix("jax_").partition("_")[2]


@pytest.mark.parametrize("preset", [p for p in list_choices("config") if get_task_name(p) in PAPER])
def test_presets_match_paper_hyperparameters(preset):
    config = load_config(config=preset, recipe="paper")
    hsl, network = config.algo, config.network
    row = (hsl.skills, hsl.beta_s, hsl.beta_m, hsl.alpha_1, hsl.alpha_2, hsl.cosine_scale)
    assert (*row, config.epsilon.anneal_steps) == PAPER[get_task_name(preset)]
    assert (config.gamma, config.batch_size, config.replay_ratio) == (0.99, 32, 32)
    assert (config.optimizer, config.lr, config.precision) == ("rmsprop", 5e-4, "float32")
    assert (config.target.interval, config.target.tau, config.td_lambda) == (200, 1, 0)
    assert (network.hidden, network.mixer_embed, network.hypernet) == (64, 32, 64)
    assert (hsl.skill_embed, hsl.reward_decoder_scale, hsl.encoder_steps) == (20, 10, 50_000)
    assert (hsl.selector_embed, hsl.interval) == (32, 5)
    assert config.buffer_size == 5000 or preset.startswith(("gobigger", "smac_27m"))  # 16 GB
    is_jax_task = preset.startswith(("smax", "jax_"))
    assert load_config(config=preset).recipe == ("tuned" if is_jax_task else "paper")


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_task_and_evaluation_are_independent_of_algorithm(algo):
    for preset in list_choices("config"):
        hsl, other = load_config(config=preset), load_config(config=preset, algo=algo)
        for key in ("env", "eval", "seed", "reward_scale", "bootstrap_timeouts"):
            assert getattr(other, key) == getattr(hsl, key)


def test_preset_applies_no_hsl_keys_to_other_algorithms():
    assert load_config("config=smax_mmm2", "algo=qmix").algo.model_dump() == {"name": "qmix"}


def test_overrides_take_precedence_in_any_order():
    config = load_config(
        "algo.skills=7", "lr=3e-4", "+total_steps=5e5", "config=smax_mmm2", "algo=hsl"
    )
    assert (config.algo.skills, config.lr, config.total_steps) == (7, 3e-4, 500_000)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config=smax_mm2", "preset 'smax_mm2'. Did you mean 'smax_mmm2'"),
        ("algo=qmx", "Did you mean 'qmix'"),
        ("algo=no.such.Thing", "cannot import algo"),
        ("algo=pathlib.Path", "must be a subclass"),
        ("env=smx", "Did you mean 'smax'"),
        ("recipe=papr", "Did you mean 'paper'"),
        ("seds=3", "Did you mean 'seeds'"),
        ("eval.episode=3", "eval: unknown key 'episode'. Did you mean 'episodes'"),
        ("algo=qmix algo.skills=3", "algo: unknown key 'skills'"),
        ("algo.skills=0", "algo.skills=0: should be greater than 0"),
        ("env.map=2s3x", "Did you mean '2s3z'"),
        ("precision=half", "'float32', 'mixed' or 'auto'"),
        ("seeds=-1", "seeds=-1: should be greater than 0"),
        ("seeds=1.5", "valid integer"),
        ("seeds=true", "takes a number"),
        ("lr=nan", "finite"),
        ("total_steps=3e9", "less than or equal to 2000000000"),
        ("batch_size=64 buffer_size=50", "batch_size=64 is larger than buffer_size=50"),
        ("eval=3", "eval=3"),
        ("seeds", "write key=value"),
        ("--seeds=3", "write key=value"),
        ("lr=[1", "cannot read 'lr=[1'"),
        ("config=smax_mmm2 env=tests.games.Coin", "Give only one"),
        ("config=missing.yaml", "cannot read missing.yaml"),
        ("batch_size_run=8", "Its equivalent here is num_envs"),
        ("t_max=2e6", "total_steps"),
        ("test_nepisode=32", "eval.episodes"),
        ("env_args.map_name=3m", "env.map"),
        ("config=qmix", "Write algo=qmix"),
        ("config=smax_mmm2 run_dir=~no_such_user/run", "cannot expand"),
        ("run_dir=no/such/run", "holds no run to resume"),
    ],
)
def test_invalid_override_raises_one_line_error(line, message):
    with pytest.raises(UserError) as error:
        load_config(*line.split())
    assert message in str(error.value) and "\n" not in str(error.value)


USER_YAML = "# réglages\nconfig: smax_mmm2\nalgo: qmix\nlr: 3e-4\neval:\n  episodes: 8\n"


@pytest.mark.parametrize(
    "content",
    [
        USER_YAML.encode(),
        USER_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        USER_YAML.encode("utf-16"),
        USER_YAML.replace(":\n  ", ".").encode(),
    ],
    ids=["plain", "windows", "utf-16", "dotted"],
)
@pytest.mark.parametrize("name", ["my file.yaml", "mine.YAML", "é, b.yml", "mine.yaml.txt"])
def test_yaml_file_equals_same_overrides(tmp_path, content, name):
    (tmp_path / name).write_bytes(content)
    expected = load_config("config=smax_mmm2", "algo=qmix", "lr=3e-4", "eval.episodes=8", "seeds=2")
    assert load_config(f"config={tmp_path}/{name}", "seeds=2") == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "lr: [1", "- a", "a:\n\tb: 1", "lr=3", "lr: !include other.yaml", "[a]: 1"),
        *("lr: 1\nlr: 2", "eval.episodes: 1\neval: {episodes: 2}"),
    ],
)
def test_malformed_yaml_raises_one_line_error(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"^[^\n]*bad\.yaml[^\n]*$"):
        load_config(config=str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize(
    "task", ["config=smax_corridor", "env.allies={marine:4,medivac:1} env.enemies={zealot:3}"]
)
def test_stored_config_round_trips(tmp_path, task):
    config = load_config(*task.split(), "recipe=paper")
    (tmp_path / "config.yaml").write_text(format_yaml(config))
    assert load_config(config=str(tmp_path / "config.yaml")) == config
    assert not diff_configs(load_config(run_dir=tmp_path), config)


def test_default_run_directory_depends_only_on_experiment():
    def get_path(*overrides):
        return get_run_directory(load_config("config=smax_mmm2", *overrides))

    assert get_path().name.startswith("MMM2-hsl-tuned-")
    assert get_path() == get_path(
        "total_steps=9", "eval.episodes=1", "devices.count=1", "gamma=0.990"
    )
    assert len({get_path(), get_path("seed=1"), get_path("lr=0.1"), get_path("algo.beta_s=7")}) == 4


@pytest.mark.parametrize("name", ["007", "my runs/été (1)", "a,b", "caf\udce9"])
def test_run_dir_is_parsed_verbatim(name):
    assert load_config("config=smax_mmm2", f"run_dir={name}").run_dir == name


def test_resume_restores_experiment_without_device_settings(tmp_path):
    stored = load_config("config=smax_mmm2", "lr=0.5", "devices.count=8")
    (tmp_path / "config.yaml").write_text(format_yaml(stored))
    resumed = load_config("algo.skills=4", run_dir=tmp_path)
    assert not diff_configs(stored, resumed) and resumed.devices.count is None


def test_mapping_value_is_replaced_and_group_is_merged(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("env: {allies: &army {marine: 4}, enemies: *army}\neval: {episodes: 8}")
    replaced = load_config("env.allies={stalker:2}", "eval={interval:9}", config=path)
    assert (replaced.env.allies, replaced.env.enemies) == ({"stalker": 2}, {"marine": 4})
    assert (replaced.eval.episodes, replaced.eval.interval) == (8, 9)
    assert load_config("env.allies.stalker=2", config=path).env.allies == {
        "marine": 4,
        "stalker": 2,
    }


def test_mapping_value_of_stored_run_is_replaced(tmp_path):
    stored = load_config("env.allies={marine:4}", "env.enemies={zealot:3}")
    (tmp_path / "config.yaml").write_text(format_yaml(stored))
    assert load_config("env.allies={stalker:2}", run_dir=tmp_path).env.allies == {"stalker": 2}
