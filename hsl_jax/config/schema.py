"""Every config key. The recipes in `configs/recipe/` supply those that have no default."""

from collections.abc import Callable, Collection, Mapping
from numbers import Real
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from hsl_jax.errors import abbreviate_value
from hsl_jax.registry import get_algorithm_class, get_environment_class, resolve_class
from hsl_jax.settings import (
    OPTIONAL_KEYS,
    AlgoSettings,
    EnvSettings,
    Fraction,
    OnPolicySettings,
    PathText,
    Settings,
)

MAX_STEPS = 2_000_000_000  # counters are int32, and the last collection may overshoot
StepCount = Annotated[int, Field(gt=0, le=MAX_STEPS)]
Count = Annotated[int, Field(gt=0, le=1_000_000)]
Width = Annotated[int, Field(gt=0, le=16_384)]


def _validate_checkpoint_name(value: Any) -> Any:
    if value in ("last", "best"):
        return str(value)
    if isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0:
        return int(cast(float, value))
    raise ValueError(f"expected last, best or a step, got {abbreviate_value(repr(value))}.")


CheckpointName = Annotated[Literal["last", "best"] | int, PlainValidator(_validate_checkpoint_name)]

PYMARL_KEYS = {
    "batch_size_run": "num_envs",
    "checkpoint_path": "run_dir",
    "env_args": "env.*, such as env.map",
    "epsilon_anneal_time": "epsilon.anneal_steps",
    "epsilon_finish": "epsilon.end",
    "epsilon_start": "epsilon.start",
    "grad_norm_clip": "max_grad_norm",
    "hidden_dim": "network.hidden",
    "hypernet_embed": "network.hypernet",
    "learner": "algo",
    "local_results_path": "run_dir",
    "mixer": "algo",
    "mixing_embed_dim": "network.mixer_embed",
    "rnn_hidden_dim": "network.hidden",
    "runner": "num_envs",
    "save_model_interval": "checkpoint.interval_s, in seconds",
    "t_max": "total_steps",
    "target_update_interval": "target.interval",
    "target_update_interval_or_tau": "target.interval or target.tau",
    "test_interval": "eval.interval",
    "test_nepisode": "eval.episodes",
    "use_cuda": "the environment variable JAX_PLATFORMS",
    "use_tensorboard": "log.tensorboard",
    "use_wandb": "log.wandb",
}


class EpsilonSettings(Settings):
    start: Fraction = 1.0
    """Probability of a random action at step 0."""
    end: Fraction = 0.05
    """Probability of a random action after the anneal."""
    anneal_steps: PositiveFloat = 50_000.0
    """Environment steps over which epsilon decays linearly."""


class LrDecaySettings(Settings):
    steps: PositiveFloat | None = None
    """Environment steps over which every learning rate decays linearly; null is no decay."""
    final_scale: Fraction = 0.1
    """The learning rate after the decay, as a fraction of the initial one."""


class TargetSettings(Settings):
    interval: NonNegativeFloat = 200.0
    """Collected trajectories between target network updates; 0 is after every update."""
    tau: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Polyak coefficient of each target network update; 1 is a hard copy."""


class NetworkSettings(Settings):
    hidden: Width = 64
    """Width of the agents' GRU."""
    unit_embed: Annotated[int, Field(ge=0, le=16_384)] = 0
    """Embedding width for agents that encode units as sets; 0 uses flat observations."""
    mixer_embed: Width = 32
    """Width of the mixer's hidden layer."""
    hypernet: Width = 64
    """Width of the mixer's hypernetworks."""


class EvalSettings(Settings):
    interval: StepCount
    """Environment steps between evaluations."""
    episodes: Count
    """Greedy episodes per seed in each evaluation."""


class CheckpointSettings(Settings):
    interval_s: NonNegativeFloat = 600
    """Seconds between checkpoints."""
    keep_replay: bool = True
    """Keep the replay buffer when the run finishes. Without it the run cannot be extended."""
    snapshots: Annotated[int, Field(ge=0, le=10_000)] = 10
    """Maximum number of evenly spaced evaluations whose weights are kept, for `checkpoint=STEP`."""


class LogSettings(Settings):
    tensorboard: bool = False
    """Write TensorBoard event files to the run directory."""
    wandb: Literal["offline", "online"] | None = None
    """Log to Weights & Biases: `offline` to the run directory, or `online` to its servers."""
    project: str = "hsl_jax"
    """The Weights & Biases project."""
    entity: str | None = None
    """The Weights & Biases team; by default your own."""


class DeviceSettings(Settings):
    count: PositiveInt | None = None
    """Local devices to shard the seeds over; all by default. On a CPU, each core is a device."""
    seeds: Literal["auto", "vmap", "loop"] = "auto"
    """How seeds share a device. `auto` loops on a CPU and vmaps elsewhere."""
    gru_kernel: bool = True
    """Run the GRU's time loop as one kernel, on Hopper GPUs in mixed precision at width 64."""
    coordinator: str | None = None
    """`host:port` of process 0, to shard seeds over several hosts."""
    processes: PositiveInt | None = None
    """Number of processes in a multi-host run; detected under Slurm."""
    process_id: NonNegativeInt | None = None
    """This process's rank; detected under Slurm."""


class UnresolvedEnvSettings(EnvSettings):
    """The stored `env.*` keys of an outside class that has not been imported."""

    model_config = ConfigDict(extra="allow")


class UnresolvedAlgoSettings(AlgoSettings):
    """The stored `algo.*` keys of an outside class that has not been imported."""

    model_config = ConfigDict(extra="allow")


class Config(Settings):
    """One experiment, and how to run it."""

    foreign_keys: ClassVar[Mapping[str, str]] = PYMARL_KEYS

    config: str | None = None
    """A preset's name, or the path of your own YAML file."""
    recipe: str
    """`tuned` (tuned for wall-clock time) or `paper` (the authors' settings)."""
    env: SerializeAsAny[EnvSettings]
    """The environment: a name or an import path."""
    algo: SerializeAsAny[AlgoSettings]
    """The algorithm: a name or an import path."""

    seed: Annotated[int, Field(ge=0, le=2_000_000_000)] = 0
    """The first seed."""
    seeds: Annotated[int, Field(gt=0, le=65_536)] = 1
    """Number of seeds that train in parallel."""
    total_steps: StepCount = 1_000_000
    """Environment steps per seed, excluding padding and evaluation."""
    init_from: PathText | None = None
    """A run directory whose policies supply the initial weights."""
    init_checkpoint: CheckpointName = "last"
    """Which policies of `init_from` to use: `last`, `best` or a step."""
    init_resize: bool = False
    """Accept arrays of other shapes from `init_from`, and copy the indices that both have."""

    sequence_length: Annotated[int, Field(ge=2, le=1024)] | None = None
    """Steps in each trajectory that is collected and replayed; null is whole episodes."""
    num_envs: Annotated[int, Field(gt=0, le=65_536)]
    """Trajectories that each seed collects at once."""
    batch_size: Annotated[int, Field(gt=0, le=16_384)] = 32
    """Trajectories per update."""
    buffer_size: Annotated[int, Field(gt=0, le=100_000_000)] = 5000
    """Capacity of the replay buffer, in trajectories."""
    replay_ratio: Annotated[float, Field(gt=0, le=10_000)] = 32.0
    """Trajectories replayed per trajectory collected."""
    priority_exponent: NonNegativeFloat | None = None
    """Sample replay in proportion to this power of the squared TD error; null is uniform."""
    learning_starts: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 0
    """Trajectories to collect before the first update, if more than one batch."""

    gamma: Fraction = 0.99
    """The discount factor."""
    td_lambda: Fraction
    """Lambda of the TD(lambda) targets, or of PPO's GAE; 0 gives one-step targets."""
    reward_scale: PositiveFloat = 1.0
    """Multiplies rewards for learning. Reported returns are unscaled."""
    bootstrap_timeouts: bool = True
    """Whether an episode truncated by the step limit bootstraps from its last state's value."""
    optimizer: Literal["adam", "radam", "rmsprop"]
    """`rmsprop` is PyTorch's, as in PyMARL."""
    lr: NonNegativeFloat
    """The learning rate."""
    lr_decay: LrDecaySettings = LrDecaySettings()
    max_grad_norm: PositiveFloat = 10.0
    """Gradients are clipped to this norm."""
    precision: Literal["float32", "mixed", "auto"]
    """`mixed` keeps activations in bfloat16; `auto` selects it on hardware where it is faster."""
    epsilon: EpsilonSettings = EpsilonSettings()
    target: TargetSettings = TargetSettings()
    network: NetworkSettings = NetworkSettings()

    eval: EvalSettings
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    devices: DeviceSettings = DeviceSettings()
    run_dir: PathText | None = None
    """The run directory; by default a name under runs/ that is unique to the experiment."""
    dry_run: bool = False
    """Print the resolved config, the device and the memory requirement, then exit."""

    @field_validator("env", "algo", mode="before")
    @classmethod
    def _validate_with_named_class(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        settings_class = resolve_class(str(info.field_name), str(values.get("name"))).settings_class
        # Converted first, because a subclass's own validators run before the inherited one.
        return settings_class.model_validate(settings_class.convert_values(values))

    @field_validator("init_from")
    @classmethod
    def _normalise_path(cls, path: str | None) -> str | None:
        return path and str(PurePath(path))  # a trailing slash must not change the experiment

    @model_validator(mode="after")
    def _validate_warm_start(self) -> Self:
        if self.init_from is None and (self.init_checkpoint != "last" or self.init_resize):
            raise ValueError("init_checkpoint and init_resize require init_from=RUN_DIR.")
        return self

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if keys := sorted(filter(self._is_set, self.algo.unused_keys)):
            hint = ", or set algo.epochs" if "replay_ratio" in keys else ""
            raise ValueError(
                f"algo={self.algo.name} does not use {', '.join(keys)}. "
                f"Remove {'them' if len(keys) > 1 else 'it'}{hint}."
            )
        return self

    @model_validator(mode="after")
    def _validate_minibatches(self) -> Self:
        if isinstance(self.algo, OnPolicySettings) and self.num_envs % self.batch_size:
            raise ValueError(
                f"algo={self.algo.name} splits each rollout into equal minibatches, so "
                f"num_envs={self.num_envs} must be a multiple of batch_size={self.batch_size}."
            )
        return self

    @model_validator(mode="after")
    def _validate_buffer_size(self) -> Self:
        if "buffer_size" in self.unused_keys:
            return self
        for key in ("batch_size", "num_envs"):
            if getattr(self, key) > self.buffer_size:
                raise ValueError(
                    f"{key}={getattr(self, key)} is larger than buffer_size={self.buffer_size}. "
                    f"Lower {key} or raise buffer_size."
                )
        return self

    @model_validator(mode="after")
    def _validate_sequence_length(self) -> Self:
        if not self.is_resolved:
            return self
        if self.sequence_length is not None and (
            reason := explain_whole_episodes(self.env.name, self.algo.name)
        ):
            raise ValueError(
                f"sequence_length={self.sequence_length} is unsupported: {reason}. "
                "Set sequence_length=null."
            )
        return self

    @model_serializer(mode="wrap")
    def _omit_unused_keys(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return remove_keys(serialize(self), self.unused_keys)

    def _is_set(self, key: str) -> bool:
        group, _, name = key.rpartition(".")
        return name in (getattr(self, group) if group else self).model_fields_set

    @property
    def unused_keys(self) -> Collection[str]:
        """The keys that the algorithm does not read. A stored config shows them by omission."""
        if isinstance(self.algo, UnresolvedAlgoSettings):
            return {key for key in OPTIONAL_KEYS if not self._is_set(key)}
        return self.algo.unused_keys

    @property
    def is_resolved(self) -> bool:
        """Whether `env` and `algo` were validated by their own settings classes."""
        unresolved = UnresolvedEnvSettings | UnresolvedAlgoSettings
        return not (isinstance(self.env, unresolved) or isinstance(self.algo, unresolved))

    @property
    def seed_numbers(self) -> range:
        return range(self.seed, self.seed + self.seeds)


def remove_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Nested `values` without the dotted `keys`."""
    remaining = {name: value for name, value in values.items() if name not in keys}
    for group, _, rest in (key.partition(".") for key in keys):
        if rest and group in remaining:
            remaining[group] = remove_keys(remaining[group], [rest])
    return remaining


def explain_whole_episodes(env_name: str, algo_name: str) -> str | None:
    """Why this environment and algorithm cannot train on sequences, or None if they can."""
    if get_environment_class(env_name).on_host:
        return f"env={env_name} runs on the host, where a checkpoint cannot hold a running episode"
    if not get_algorithm_class(algo_name).supports_sequences:
        return f"algo={algo_name} does not set supports_sequences = True"
    return None
