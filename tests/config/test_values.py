"""A value has the same meaning in YAML and on the command line, within stated limits."""

import json
import math

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax import UserError, load_config
from hsl_jax.config.experiment_id import flatten_keys
from hsl_jax.config.load import format_yaml

BASE_OVERRIDES = "env=jaxmarl", "algo=vdn"


@pytest.fixture(params=["yaml", "command_line"])
def load_value(request, tmp_path):
    """Loads `key: text` from a file, or `key=text` as an override, and returns the key's value."""

    def load(key, text):
        (tmp_path / "mine.yaml").write_text(f"{key}: {text}", encoding="utf-8")
        override = f"config={tmp_path}/mine.yaml" if request.param == "yaml" else f"{key}={text}"
        return flatten_keys(load_config(*BASE_OVERRIDES, override).model_dump())[key]

    return load


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        *(("run_dir", text, text) for text in ("1.10", "007", "1e3", "no", "True", "12:30", "a,b")),
        *(
            ("log.project", text, text)
            for text in ("1.10", "010", "0x1f", "off", "2027-01-08", "a${b", "???", "été 2", "a=b")
        ),
        ("log.project", "'a, b'", "a, b"),
        ("log.entity", "None", None),
        ("log.entity", "'null'", "null"),
        ("priority_exponent", "~", None),
        ("seed", "010", 10),
        ("seed", "08", 8),
        ("total_steps", "1_000_000", 1_000_000),
        ("total_steps", "2.5E6", 2_500_000),
        ("lr", ".5e-3", 0.0005),
        ("lr", "+1.", 1.0),
        ("log.tensorboard", "yes", True),
        ("checkpoint.keep_replay", "Off", False),
        (
            "env.options.x",
            "[1e-3, 2, FALSE, null, a b, '010']",
            [0.001, 2, False, None, "a b", "010"],
        ),
        ("env.options.x", "[{a: 1.10}, -inf]", [{"a": 1.1}, -math.inf]),
    ],
)
def test_value_is_read_by_its_key_type(load_value, key, text, expected):
    assert repr(load_value(key, text)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("lr", "0,001", "is ambiguous"),
        ("total_steps", "1,000,000", "is ambiguous"),
        ("total_steps", "500.000", "Write 500 or 500000"),
        ("priority_exponent", "yes", "valid number"),
        ("priority_exponent", "true", "takes a number"),
        ("devices.count", "true", "takes a number"),
        ("seed", "0x10", "valid integer"),
        ("checkpoint.interval_s", "10:00", "valid number"),
        *(("env.options.x", text, "is ambiguous") for text in ("no", "010", "0x10", "1:30")),
        ("env.allies", "{marine: 1, marine: 2}", "duplicate key 'marine'"),
        pytest.param("env.options.x", "[" * 500 + "]" * 500, "20 levels", id="deep_value"),
        pytest.param("a." * 400 + "a", "1", "20 levels", id="deep_key"),
        pytest.param("log.project", "a" * 100_001, "100,000 bytes", id="long_value"),
    ],
)
def test_ambiguous_or_oversized_value_is_rejected(load_value, key, text, message):
    with pytest.raises(UserError, match=message) as error:
        load_value(key, text)
    assert len(str(error.value)) < 400 and "--multirun" not in str(error.value)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 9)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(ALIAS_BOMB, "aliases expanded", id="alias_bomb"),
        pytest.param("a: &a [*a]", "20 levels", id="recursive_list"),
        pytest.param("a: &a {<<: *a}", "20 levels", id="recursive_merge"),
    ],
)
def test_alias_expansion_is_limited(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(config=tmp_path / "mine.yaml")


def test_yaml_merge_key_matches_pyyaml(tmp_path):
    options = "{a: &a {x: 1, y: 2}, b: &b {y: 3, z: 4}, c: {x: 5, <<: [*a, *b]}, d: !!str 1.10}"
    (tmp_path / "mine.yaml").write_text(f"env.options: {options}")
    config = load_config(*BASE_OVERRIDES, config=tmp_path / "mine.yaml")
    assert config.env.options == yaml.safe_load(options)


@pytest.mark.parametrize(
    "text",
    [
        "{a:1,b:{c:[1.5,-2,true,null]},d:host:1x}",
        "[ a , b c ,[],{}]",
        r"a\,b\ c",
        r"'it\'s, [x]'",
        r'"C:\dir\\"',
        "''",
    ],
)
def test_override_syntax_matches_hydra(text):
    expected = OverridesParser.create().parse_override(f"x={text}").value()
    assert load_config(*BASE_OVERRIDES, f"env.options.x={text}").env.options == {"x": expected}


TEXT = st.text("ae01.,:_-~#&*!<'\"{[ \t\n\x85\u2028é", max_size=6)
SCALARS = st.one_of(
    st.sampled_from([None, True, "None", "null", "1e3", "010", "no", "inf", "a${b", "<<", "", "~"]),
    st.integers(),
    st.floats(allow_nan=False),
    TEXT,
)


@given(st.lists(SCALARS | st.dictionaries(TEXT, SCALARS, max_size=3), max_size=12))
def test_stored_values_round_trip(tmp_path_factory, values):
    config = load_config(*BASE_OVERRIDES, **{"env.options.x": values})
    run_directory = tmp_path_factory.mktemp("run")
    (run_directory / "config.yaml").write_text(format_yaml(config), encoding="utf-8")
    actual = load_config(run_dir=run_directory).env.options["x"]
    assert json.dumps(actual) == json.dumps(values)
