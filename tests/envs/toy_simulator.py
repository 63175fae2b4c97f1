"""A simulator that reports on its worker and fails on request. It does not import JAX."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from hsl_jax.envs.host.simulators.base import Simulator, Step
from hsl_jax.envs.spec import EnvSpec

MAX_STEPS = 12


def get_length(seed):
    return 8 + seed % 8


class Countdown(Simulator):
    """The reward is the sum of the actions. An episode is won after `get_length(seed)` steps."""

    def __init__(self, settings):
        super().__init__(settings)
        self.spec = EnvSpec(2, 3, obs_size=2, state_size=3, max_steps=MAX_STEPS, has_wins=True)

    def reset(self, seed):
        self.seed, self.time = seed, 0
        self.log_event("reset")
        if self.settings.launch_game:
            game = subprocess.Popen(["sleep", "600"])
            self.log_event(f"game:{game.pid}")
        return self.get_arrays()

    def step(self, actions):
        self.time += 1
        self.log_event("step")
        arrays = self.get_arrays()
        if self.time == 7 and self.settings.fault and self.should_fail():
            arrays = self.inject_fault(arrays)
        won = self.time == get_length(self.seed)
        return Step(arrays, sum(actions), terminated=won, won=won)

    def get_arrays(self):
        is_isolated = "jax" not in sys.modules and os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return {
            "obs": [[self.time, 0], [self.time, 1]],
            "state": [self.time, self.seed % 1000, is_isolated],
            "available": np.ones((2, 3), bool),
            "alive": [True, True],
        }

    def should_fail(self):
        """Always, or once per `trigger*` file in `log_directory`, after `fault_free_resets`."""
        if self.settings.fail_always:
            return True
        if (
            Path(self.settings.log_directory, "log").read_text().count("reset")
            <= self.settings.fault_free_resets
        ):
            return False
        for trigger in Path(self.settings.log_directory).glob("trigger*"):
            try:
                trigger.unlink()
            except FileNotFoundError:
                continue
            return True
        return False

    def inject_fault(self, arrays):
        self.log_event("fault")
        match self.settings.fault:
            case "raise":
                raise RuntimeError("injected exception")
            case "die":
                print("injected crash")
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(600)
            case "leave_group":
                os.setpgid(0, 0)
                time.sleep(600)
            case "partial_response":
                descriptor = int(sys.orig_argv[-1].rpartition("(")[2].rstrip(")"))
                os.write(descriptor, b"\0")
                time.sleep(600)
            case "shape":
                return arrays | {"obs": [0, 0]}
            case "nan":
                return arrays | {"state": [np.nan] * 3}

    def log_event(self, event):
        if self.settings.log_directory:
            with Path(self.settings.log_directory, "log").open("a") as file:
                file.write(f"{os.getpid()} {event}\n")

    def close(self):
        self.log_event("close")
