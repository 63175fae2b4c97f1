"""The public checker passes on every environment. test_smac.py runs it on SMAC."""

import pytest

from hsl_jax.envs.check import check_environment
from tests.envs.helpers import TOY, needs_gobigger, needs_grf, needs_pettingzoo

slow = pytest.mark.slow


def make_case(name, *marks, **settings):
    label = "-".join(str(value) for value in (name.rpartition(".")[2], *settings.values()))
    return pytest.param(name, settings, marks=marks, id=label)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        make_case(TOY),
        make_case("smax", map="3m"),
        make_case("smax", slow, map="MMM2"),
        make_case("smax", slow, map="corridor"),
        make_case("smax", slow, map="smacv2_5_units"),
        make_case("pacmen"),
        make_case("jaxmarl", task="MPE_simple_spread_v3"),
        make_case("jaxmarl", slow, task="HeuristicEnemySMAX", options={"scenario": "3m"}),
        make_case("jaxmarl", slow, task="overcooked"),
        make_case("jaxmarl", slow, task="hanabi"),
        make_case("jaxmarl", slow, task="switch_riddle"),
        make_case("pettingzoo", needs_pettingzoo),
        make_case("pettingzoo", needs_pettingzoo, slow, task="mpe2.simple_speaker_listener_v4"),
        make_case("grf", needs_grf, slow, scenario="3_vs_1_with_keeper"),
        make_case("grf", needs_grf, slow, scenario="counterattack_hard"),
        make_case("grf", needs_grf, slow, scenario="corner"),
        make_case("jax_gobigger", slow, match_time_s=4),
        make_case("gobigger", needs_gobigger, match_time_s=4),
        make_case("gobigger", needs_gobigger, slow, thorns=4),
    ],
)
def test_environment_passes_the_checker(make_env, name, settings):
    assert check_environment(make_env(name, **settings)) == []
