"""The suite's sections. Each yields cases: labels, a function and its arguments."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from benchmarks import bridge, commands, engine, gobigger, peer, sizes, training
from benchmarks.processes import Row
from hsl_jax.registry import ALGORITHMS

RESULT_TASKS = {
    "6h_vs_8z": (["config=smax_6h_vs_8z"], 0.8),
    "2s3z": (["env=smax", "env.map=2s3z"], 0.8),
    "MMM2": (["config=smax_mmm2"], 0.9),
}
"""Each map's overrides, and the win rate to reach."""
SAME_WORK_OVERRIDES = [
    "algo=qmix",
    "sequence_length=128",
    "batch_size=32",
    "replay_ratio=16",
    "num_envs=16",
    "buffer_size=256",
    "network.unit_embed=0",
]

# JaxMARL's defaults, and HSL's network sizes with the schedule and learning rate retuned.
# Each evaluates about as often as hsl_jax; the default interval would overstate their times.
NARROW_SETTINGS = peer.HSL_PAPER_SIZES | {
    "TOTAL_TIMESTEPS": 1e6,
    "TEST_INTERVAL": 0.034,
    "TEST_NUM_ENVS": 64,
}
DEFAULT_SETTINGS = {"TEST_INTERVAL": 0.0034, "TEST_NUM_ENVS": 64}
PEERS: dict[str, tuple[str, Row]] = {
    "JaxMARL PQN-VDN, width 64": ("pqn_vdn", NARROW_SETTINGS | {"LR": 2e-3}),
    "JaxMARL QMIX, width 64": ("qmix", NARROW_SETTINGS | {"LR": 1e-3}),
    "JaxMARL PQN-VDN, as shipped": ("pqn_vdn", DEFAULT_SETTINGS),
    "JaxMARL QMIX, as shipped": ("qmix", DEFAULT_SETTINGS),
}
ON_POLICY_WIDTHS = {"pqn_vdn": 512, "ippo": 128, "mappo": 128}
"""The width of each JaxMARL script's network, as shipped."""
NARROW_PPO_SETTINGS = {"FC_DIM_SIZE": 64, "GRU_HIDDEN_DIM": 64, "TOTAL_TIMESTEPS": 2e6}
ON_POLICY_PEERS: dict[str, dict[str, Row]] = {
    "pqn_vdn": {"width 64": PEERS["JaxMARL PQN-VDN, width 64"][1], "as shipped": DEFAULT_SETTINGS},
    "ippo": {"width 64": NARROW_PPO_SETTINGS, "as shipped": {}},
    "mappo": {"width 64": NARROW_PPO_SETTINGS, "as shipped": {}},
}
# These give JaxMARL's PQN-VDN the network and the sequences of `recipe=paper`.
SAME_WORK_PQN_SETTINGS = {
    "NORM_TYPE": "layer_norm",
    "NORM_INPUT": False,
    "MEMORY_WINDOW": 1,
    "TEST_DURING_TRAINING": False,
}


class Case(NamedTuple):
    labels: Row
    function: Callable[..., Any]
    arguments: Row


class Plan(NamedTuple):
    quick: bool
    checkout: str | None
    same_work_seed_counts: list[int]
    large_seed_count: int
    peer_timeout_s: float
    on_gpu: bool

    @property
    def seconds(self) -> float:
        return 4 if self.quick else 6

    def make_training_case(self, labels: Row, *overrides: str) -> Case:
        label_overrides = [
            f"{key}={labels[key]}" for key in ("algo", "seeds", "recipe") if key in labels
        ]
        arguments = [f"config=smax_{labels['map'].lower()}", *label_overrides, *overrides]
        return Case(
            labels, training.time_training, {"overrides": arguments, "seconds": self.seconds}
        )


def generate_machine_cases(plan: Plan) -> Iterator[Case]:
    yield Case({}, training.measure_matmul_gflops, {})


def generate_engine_cases(plan: Plan) -> Iterator[Case]:
    for name in engine.DEFAULT_MAPS[:1] if plan.quick else engine.DEFAULT_MAPS:
        yield Case({"map": name}, engine.compare_engines, {"maps": [name]})


def generate_gobigger_cases(plan: Plan) -> Iterator[Case]:
    if not plan.quick:
        yield Case({}, gobigger.compare_engines, {})


def generate_same_work_cases(plan: Plan) -> Iterator[Case]:
    for name in engine.DEFAULT_MAPS[1:2] if plan.quick else engine.DEFAULT_MAPS:
        for seed_count in plan.same_work_seed_counts:
            labels = {"map": name, "seeds": seed_count}
            if plan.checkout:
                arguments: Row = {
                    "checkout": plan.checkout,
                    "map_name": name,
                    "seed_count": seed_count,
                }
                arguments["seconds"] = plan.seconds
                yield Case(labels | {"trainer": "JaxMARL"}, peer.time_peer_training, arguments)
            yield plan.make_training_case(labels | {"trainer": "hsl_jax"}, *SAME_WORK_OVERRIDES)
            if plan.on_gpu:
                xla_labels = labels | {"trainer": "hsl_jax without the GRU kernel"}
                yield plan.make_training_case(
                    xla_labels, *SAME_WORK_OVERRIDES, "devices.gru_kernel=false"
                )


def generate_algorithm_cases(plan: Plan) -> Iterator[Case]:
    seed_count = plan.large_seed_count if plan.on_gpu else 1
    for recipe in ("tuned",) if plan.quick else ("tuned", "paper"):
        for algo in ("qmix", "hsl") if plan.quick else ALGORITHMS:
            yield plan.make_training_case(
                {"map": "MMM2", "algo": algo, "recipe": recipe, "seeds": seed_count}
            )


def generate_replica_cases(plan: Plan) -> Iterator[Case]:
    for device_count in () if plan.quick else (1,) if plan.on_gpu else (1, 2):
        overrides = "sequence_length=null", f"devices.count={device_count}"
        yield plan.make_training_case({"map": "MMM2", "devices": device_count}, *overrides)


def generate_scale_cases(plan: Plan) -> Iterator[Case]:
    for seed_count, buffer_size in (
        () if plan.quick else ((4, 5000), (plan.large_seed_count, 5000), (4, 50_000))
    ):
        labels = {
            "map": "5m_vs_6m",
            "algo": "qmix",
            "seeds": seed_count,
            "buffer_size": buffer_size,
        }
        yield plan.make_training_case(
            labels, f"buffer_size={buffer_size}", "replay_ratio=4", "batch_size=32"
        )


def generate_start_up_cases(plan: Plan) -> Iterator[Case]:
    yield Case({}, commands.time_start_up, {})


def generate_default_run_cases(plan: Plan) -> Iterator[Case]:
    if not plan.quick:
        yield Case({}, commands.time_default_run, {})


def generate_untuned_input_cases(plan: Plan) -> Iterator[Case]:
    for name, (overrides, step_count) in () if plan.quick else sizes.INPUTS.items():
        yield Case(
            {"input": name},
            sizes.time_run_lifecycle,
            {"overrides": overrides, "step_count": step_count},
        )


def generate_host_bridge_cases(plan: Plan) -> Iterator[Case]:
    if not plan.quick:
        yield Case({}, bridge.time_bridge, {})


def generate_time_to_result_cases(plan: Plan) -> Iterator[Case]:
    for seed in () if plan.quick else range(3):
        for name, (overrides, win_rate) in RESULT_TASKS.items():
            labels, target = {"map": name, "seed": seed}, {"win_rate": win_rate}
            hsl_arguments = {"overrides": [*overrides, f"seed={seed}"]} | target
            yield Case(
                labels | {"trainer": "hsl_jax HSL"}, commands.measure_time_to_result, hsl_arguments
            )
            has_peers = plan.checkout and name != "MMM2"  # JaxMARL has no MMM2
            for trainer, (script, settings) in PEERS.items() if has_peers else ():
                arguments: Row = {"checkout": plan.checkout, "script": script, "map_name": name}
                arguments |= {
                    "settings": settings,
                    "seed": seed,
                    "timeout_s": plan.peer_timeout_s,
                } | target
                yield Case(
                    labels | {"trainer": trainer}, peer.measure_peer_time_to_result, arguments
                )


def generate_on_policy_same_work_cases(plan: Plan) -> Iterator[Case]:
    for algo, shipped_width in () if plan.quick else ON_POLICY_WIDTHS.items():
        for width, seed_count in product((64, shipped_width), plan.same_work_seed_counts):
            labels: Row = {"width": f"width {width}", "algo": algo, "seeds": seed_count}
            if plan.checkout:
                widths = dict.fromkeys(("HIDDEN_SIZE", "FC_DIM_SIZE", "GRU_HIDDEN_DIM"), width)
                arguments: Row = {"checkout": plan.checkout, "script": algo, "map_name": "2s3z"}
                arguments |= {"settings": SAME_WORK_PQN_SETTINGS | widths}
                arguments |= {"seed_count": seed_count, "seconds": plan.seconds}
                yield Case(labels | {"trainer": "JaxMARL"}, peer.time_peer_script, arguments)
            overrides = [*RESULT_TASKS["2s3z"][0], f"algo={algo}", "recipe=paper", "precision=auto"]
            overrides += [f"network.hidden={width}", f"seeds={seed_count}"]
            arguments = {"overrides": overrides, "seconds": plan.seconds}
            yield Case(labels | {"trainer": "hsl_jax"}, training.time_training, arguments)


def generate_on_policy_time_to_result_cases(plan: Plan) -> Iterator[Case]:
    overrides, win_rate = RESULT_TASKS["2s3z"]
    for seed, (algo, peers) in product(() if plan.quick else range(3), ON_POLICY_PEERS.items()):
        # JaxMARL's PPO scripts report only their training episodes, so both sides use those.
        metric = "win_rate" if algo == "pqn_vdn" else "train_win_rate"
        options = f"algo={algo}", f"seed={seed}", "total_steps=3e6"
        arguments: Row = {"overrides": [*overrides, *options]}
        arguments |= {"win_rate": win_rate, "metric": metric}
        labels = {"seed": f"seed {seed}", "algo": algo}
        yield Case({"trainer": "hsl_jax"} | labels, commands.measure_time_to_result, arguments)
        for name, settings in peers.items() if plan.checkout else ():
            arguments = {"checkout": plan.checkout, "script": algo, "map_name": "2s3z"}
            arguments |= {"settings": settings, "seed": seed, "win_rate": win_rate}
            arguments |= {"timeout_s": plan.peer_timeout_s}
            trainer = {"trainer": f"JaxMARL {name}"}
            yield Case(trainer | labels, peer.measure_peer_time_to_result, arguments)


SECTIONS = {
    "machine": generate_machine_cases,
    "engines": generate_engine_cases,
    "gobigger": generate_gobigger_cases,
    "same_work": generate_same_work_cases,
    "algorithms": generate_algorithm_cases,
    "replicas": generate_replica_cases,
    "scale": generate_scale_cases,
    "start_up": generate_start_up_cases,
    "default_run": generate_default_run_cases,
    "untuned_inputs": generate_untuned_input_cases,
    "host_bridge": generate_host_bridge_cases,
    "to_result": generate_time_to_result_cases,
    "on_policy_same_work": generate_on_policy_same_work_cases,
    "on_policy_to_result": generate_on_policy_time_to_result_cases,
}
