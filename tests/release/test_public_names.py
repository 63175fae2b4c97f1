"""The import paths and names that 0.1.0's README and docs show."""

import inspect
import pkgutil
from importlib.util import find_spec

import pytest

# Each module's names. A name that the docs give without a module is listed under its 0.1.0 module.
# Instance attributes, and the methods of `batch`, are used by the programs in examples/ instead.
PUBLIC_NAMES = {
    "hsl_jax": (
        "Config Interrupted Policy Policy.start Policy.step RunFolder RunFolder.config "
        "RunFolder.metrics RunFolder.summary UserError evaluate_run load_config load_policy "
        "render_run run_sweep run_training write_report"
    ),
    "hsl_jax.algorithms.base": (
        "Algorithm Algorithm.act Algorithm.after_updates Algorithm.epsilon Algorithm.init "
        "Algorithm.init_extras Algorithm.initial_memory Algorithm.losses Algorithm.num_skills "
        "Algorithm.objectives Algorithm.settings_class Losses Losses.episode_errors "
        "Model.extras Model.params Model.target Objective.active"
    ),
    "hsl_jax.algorithms.cds": "CDS",
    "hsl_jax.algorithms.choice": "choose_every epsilon_greedy",
    "hsl_jax.algorithms.hsd": "HSD",
    "hsl_jax.algorithms.hsl": "HSL",
    "hsl_jax.algorithms.qmix": "QMIX QMIX.mixer VDN",
    "hsl_jax.algorithms.qplex": "QPLEX",
    "hsl_jax.algorithms.rode": "RODE",
    "hsl_jax.algorithms.roma": "ROMA",
    "hsl_jax.algorithms.td": (
        "TDResult.episode_errors TDResult.loss TDResult.penalties double_q td_loss "
        "unroll_with_target"
    ),
    "hsl_jax.envs.base": (
        "EnvSpec Environment Environment.close Environment.observe Environment.reset "
        "Environment.settings_class Environment.state_scale Environment.step Frame Observation "
        "Outcome SingleEnvironment.reset_one SingleEnvironment.step_one"
    ),
    "hsl_jax.envs.check": "check_environment",
    "hsl_jax.envs.host.bridge": "HostEnvironment HostSettings",
    "hsl_jax.envs.host.simulators.base": "Simulator Simulator.reset Simulator.step Step",
    "hsl_jax.envs.random_play": "play_randomly",
    "hsl_jax.envs.smax": "Smax Smax.observe Smax.state_scale",
    "hsl_jax.envs.spec": "EnvSpec EnvSpec.ally_state_size EnvSpec.basic_actions EnvSpec.units",
    "hsl_jax.networks.agent": "Trunk features",
    "hsl_jax.networks.layers": "Linear MLP",
    "hsl_jax.networks.mixers": "NoMixer SumMixer",
    "hsl_jax.networks.precision": "matmul",
    "hsl_jax.networks.units": "TargetScores",
    "hsl_jax.registry": "ALGORITHMS",
    "hsl_jax.settings": "AlgoSettings EnvSettings",
    "hsl_jax.steps": (
        "Decision Decision.action Decision.skill Inputs.available Inputs.time "
        "Inputs.unless_forced Steps.decision Steps.episode Steps.inputs first_inputs"
    ),
}
# The leading parameters, in order, that docs/api.md shows.
PARAMETERS = {
    "Policy.step": "self state obs available alive skill",
    "RunFolder": "path",
    "evaluate_run": "run_dir episodes env",
    "load_policy": "run_dir seed",
    "render_run": "run_dir out",
    "run_training": "config",
    "write_report": "runs out",
}
COMMANDS = ["train", "evaluate", "render", "report", "envs.check", "envs.host.install"]


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_a_module_keeps_its_documented_names(module_name):
    missing = []
    for name in PUBLIC_NAMES[module_name].split():
        try:
            pkgutil.resolve_name(f"{module_name}:{name}")
        except AttributeError:
            missing.append(name)
    assert missing == []


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_keeps_its_documented_parameters(name):
    expected = PARAMETERS[name].split()
    parameters = inspect.signature(pkgutil.resolve_name(f"hsl_jax:{name}")).parameters
    assert list(parameters)[: len(expected)] == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command_keeps_its_module(command):
    assert find_spec(f"hsl_jax.{command}") is not None


def test_interrupted_is_a_system_exit():
    assert issubclass(pkgutil.resolve_name("hsl_jax:Interrupted"), SystemExit)
