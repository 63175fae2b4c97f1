"""The host loop: train a chunk, evaluate, log, save checkpoints and handle signals."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Int, PyTree

from hsl_jax.errors import UserError
from hsl_jax.inference.batching import EpisodeCounts, iterate_evaluation_batches
from hsl_jax.runs.multihost import all_reduce_max, broadcast_path
from hsl_jax.runs.restore import restore_combined_state
from hsl_jax.runs.run import Run
from hsl_jax.runs.warm_start import WarmStart
from hsl_jax.runtime.progress import ProgressBar, log_message
from hsl_jax.runtime.signals import Interrupted, defer_signals
from hsl_jax.storage.checkpoints import (
    Checkpoints,
    flatten_by_path,
    get_policy_checkpoints,
    get_state_checkpoints,
)
from hsl_jax.storage.files import Record
from hsl_jax.training.evaluation import DROPPED_EPISODES_MESSAGE, EvaluationTotals
from hsl_jax.training.trainer import Trainer, TrainState

CHUNK_SECONDS = 2.0
"""Also bounds memory: on a CPU, XLA releases some small allocations only when a call returns."""
MAX_STALLED_CHUNKS = 10


class TrainingDriver:
    """Trains runs that share one Trainer, each in its own slice of the seed axis."""

    def __init__(self, runs: Sequence[Run], trainer: Trainer, start_time: float) -> None:
        self.runs, self.trainer, self.layout = runs, trainer, trainer.layout
        ends = accumulate(run.config.seeds for run in runs)
        self._seed_slices = {
            run: slice(end - run.config.seeds, end) for run, end in zip(runs, ends, strict=True)
        }
        self._time_origins = {run: start_time - run.summary["wall_s"] for run in runs}
        self._saved_steps = {run: run.summary["step"] for run in runs}
        self._is_writer = jax.process_index() == 0
        self._chunk_steps, self._stalled_chunk_count = 1, 0
        self._signals: list[int] = []
        self.state: TrainState

    def run(self, warm_start: WarmStart | None) -> None:
        """Train every run to its end. On a signal or an exception, save and then raise."""
        self._initialize_runs(warm_start)
        with defer_signals() as self._signals:
            error = self._train_until_stopped()
            save_errors = self._save_checkpoints("interrupted")

        if error is not None and not isinstance(error, UserError | OSError):
            log_message("\n".join(save_errors) or "Saved a checkpoint. The same command resumes.")
            raise error
        if save_errors:
            messages = [str(error), *save_errors] if error else save_errors
            raise UserError("\n".join(dict.fromkeys(messages))) from error
        if self._signals:
            interruption = Interrupted(self._signals[0], self._signals)
            log_message(f"{interruption.signal.name}: saved. The same command resumes.")
            raise interruption from error
        if error is not None:
            raise UserError(f"{error}\nThe run is saved. The same command resumes.") from error

    def _initialize_runs(self, warm_start: WarmStart | None) -> None:
        """Compile, restore or create the training state, and start writing each run."""
        seed_slices = {r.resume_path: self._seed_slices[r] for r in self.runs if r.resume_path}
        # A single run loads directly onto its devices, and fails before compiling if corrupt.
        loads_directly = len(self.runs) == len(seed_slices) == 1
        if loads_directly:
            self.state = Checkpoints.load(next(iter(seed_slices)), self.trainer.shapes)
        start_time = time.monotonic()
        self.trainer.compile()
        compile_s = time.monotonic() - start_time
        if not loads_directly:
            self.state = restore_combined_state(self.trainer, seed_slices)
        if warm_start:
            new_runs = {self._seed_slices[run]: run for run in self.runs if not run.resume_path}
            seeds = self.state.seeds
            model = warm_start.copy_weights(self.layout.gather_to_host(seeds.model), new_runs)
            seeds = seeds._replace(model=self.layout.shard_to_devices(model))
            self.state = self.state._replace(seeds=seeds)
        for run in self.runs:
            run.record_setup(self.layout.describe(), self.layout.mixed_precision, compile_s)
            if self._is_writer:
                self._follow_rename(run)
                run.start_writing()

    def _train_until_stopped(self) -> BaseException | None:
        """Returns the exception that stopped training, if any."""
        interval_s, last_save_time = self.runs[0].config.checkpoint.interval_s, time.monotonic()
        total_steps = max(run.config.total_steps for run in self.runs)
        save_due = 0
        with closing(ProgressBar(self._get_min_step(), total_steps)) as progress_bar:
            while True:
                error: BaseException | None = None
                try:
                    if not save_due:
                        self._advance_runs()
                    elif save_errors := self._save_checkpoints("running"):
                        raise UserError(save_errors[0])
                    else:
                        last_save_time = time.monotonic()
                except BaseException as caught:  # includes sys.exit() in the user's code
                    error = caught
                save_due, failed = all_reduce_max(
                    not save_due and time.monotonic() - last_save_time >= interval_s,
                    error is not None,
                )
                stops = self._poll_signals() or failed or all(run.finished for run in self.runs)
                progress_bar.update(self._get_min_step(), self._format_progress(), bool(stops))
                if stops:
                    return error or (UserError("another host failed.") if failed else None)

    def _poll_signals(self) -> bool:
        """Whether any process has received a signal. Every process must call this."""
        (number,) = all_reduce_max(self._signals[0] if self._signals else 0)
        if number and not self._signals:
            self._signals.append(number)
        return bool(number)

    def _advance_runs(self) -> None:
        """Train one chunk towards each run's next evaluation, and evaluate those that reach it."""
        evaluation_steps = {run: run.next_evaluation_step for run in self.runs if not run.finished}
        if any(evaluation_steps.values()):
            self._train_chunk(
                {
                    run: min(run.summary["step"] + self._chunk_steps, step)
                    for run, step in evaluation_steps.items()
                }
            )
        due_runs = [run for run, step in evaluation_steps.items() if run.summary["step"] == step]
        (env_failed,) = all_reduce_max(self.trainer.env.failure is not None)
        if due_runs and not env_failed:
            self._evaluate_runs(due_runs)
        if self.trainer.env.failure or self._stalled_chunk_count >= MAX_STALLED_CHUNKS:
            raise UserError(self.trainer.env.failure or DROPPED_EPISODES_MESSAGE)

    def _train_chunk(self, target_steps: dict[Run, int]) -> None:
        start_time = time.monotonic()
        self.state = self.trainer.train(self.state, self._repeat_per_seed(target_steps))
        seeds = self.state.seeds
        env_steps, failed = self.layout.gather_to_host((seeds.progress.env_steps, seeds.failed))
        seconds = time.monotonic() - start_time

        stalled, seed_count = False, sum(run.config.seeds for run in target_steps)
        for run, target_step in target_steps.items():
            run_steps, run_failed = (x[self._seed_slices[run]] for x in (env_steps, failed))
            step = int(run_steps.min(where=~run_failed, initial=target_step))
            stalled |= step < target_step and step == run.summary["step"]
            run_seconds = seconds * run.config.seeds / seed_count
            run.record_chunk(step, int(run_steps.sum(dtype=np.int64)), run_seconds)
        self._stalled_chunk_count = self._stalled_chunk_count + 1 if stalled else 0
        # Chunk boundaries do not affect results, so the chunk size can adapt to wall time.
        chunk_steps = int(self._chunk_steps * min(CHUNK_SECONDS / seconds, 4)) + 1
        max_interval = max(run.config.eval.interval for run in target_steps)
        (self._chunk_steps,) = all_reduce_max(min(chunk_steps, max_interval))

    def _evaluate_runs(self, runs: list[Run]) -> None:
        """Evaluate `runs` and record their rows. After a signal, resuming repeats it instead."""
        seeds, seed_count = self.state.seeds, self.trainer.seed_count
        progress, failed, dropped_counts, metric_sums = self.layout.gather_to_host(
            (seeds.progress, seeds.failed, seeds.dropped_episodes, seeds.totals)
        )
        episode_counts = self._repeat_per_seed({run: run.config.eval.episodes for run in runs})
        episode_counts *= ~failed[:seed_count]
        steps = self._repeat_per_seed({run: run.summary["step"] for run in runs})
        evaluate = partial(
            self.trainer.evaluate, seeds.model, progress.env_steps[:seed_count], steps
        )
        epsilons = np.zeros(seed_count)

        def evaluate_batch(
            counts: EpisodeCounts, first_episodes: EpisodeCounts
        ) -> EvaluationTotals:
            nonlocal epsilons
            batch_totals, epsilons = evaluate(counts, first_episodes)
            return batch_totals

        batch_size = self.layout.eval_width
        for totals in iterate_evaluation_batches(evaluate_batch, episode_counts, batch_size):
            is_incomplete = np.any(totals.episodes < episode_counts)
            if is_incomplete and self._poll_signals():
                return
        if is_incomplete:
            raise UserError(self.trainer.env.failure or DROPPED_EPISODES_MESSAGE)

        def make_row(run: Run, seed: int, seed_index: int) -> Record:
            seed_totals, seed_sums = jax.tree.map(itemgetter(seed_index), (totals, metric_sums))
            return {
                "seed": seed,
                "step": run.summary["step"],
                "env_steps": int(progress.env_steps[seed_index]),
                "wall_s": round(time.monotonic() - self._time_origins[run], 2),
                **seed_totals.compute_means(run.spec),
                "epsilon": round(float(epsilons[seed_index]), 6),
                **self.trainer.metrics.compute_means(seed_sums),
                "train_episodes": int(progress.episodes[seed_index]),
                "dropped_episodes": int(dropped_counts[seed_index]),
                "updates": int(progress.updates[seed_index]),
                "failed": bool(failed[seed_index]),
            }

        metric_sums = jax.tree.map(np.array, metric_sums)
        weights = flatten_by_path(self.layout.gather_to_host(seeds.model._replace(target={})))
        try:
            for run in runs:
                seed_slice = self._seed_slices[run]
                indexed_seeds = enumerate(run.config.seed_numbers, start=seed_slice.start)
                rows = [make_row(run, seed, seed_index) for seed_index, seed in indexed_seeds]
                if self._is_writer:
                    self._follow_rename(run)
                    run.directory.append_metrics(rows)
                    run.loggers.write(rows)
                run.record_evaluation(rows)
                metric_sums.sums[seed_slice] = metric_sums.counts[seed_slice] = 0
                if self._is_writer:
                    run_weights = jax.tree.map(itemgetter(seed_slice), weights)
                    run.snapshots.record_evaluation(run_weights, run.summary)
        finally:  # the state must match the summaries, even if only some rows were written
            seeds = seeds._replace(totals=self.layout.shard_to_devices(metric_sums))
            self.state = self.state._replace(seeds=seeds)

    def _follow_rename(self, run: Run) -> None:
        if not run.directory.follow_rename():
            raise UserError(self._format_missing_directory(run))

    def _save_checkpoints(self, unfinished_status: str) -> list[str]:
        """Save every run that can be saved. Returns messages about the others."""
        messages = []
        for run in self.runs:
            path = broadcast_path(run.directory.path if run.directory.follow_rename() else None)
            if path is None:
                messages.append(self._format_missing_directory(run))
                continue
            run.directory.path = path
            run.summary["status"] = "finished" if run.finished else unfinished_status
            run.summary["wall_s"] = time.monotonic() - self._time_origins[run]
            try:
                self._save_run(run)
            # RuntimeError: a compiled call failed after its input state had been donated.
            except (UserError, OSError, RuntimeError) as error:
                reason = str(error).partition("\n")[0]
                messages.append(f"{reason}. {self._format_lost_steps(run)}")
        return messages[:3]

    def _save_run(self, run: Run) -> None:
        if self._is_writer:
            run.snapshots.save_best(run.summary)
        policy = self._select_seeds(self.state.seeds.model._replace(target={}), run)
        get_policy_checkpoints(run.directory).save(policy, run.summary)
        state_checkpoints = get_state_checkpoints(run.directory)
        keeps_replay = run.config.checkpoint.keep_replay or not run.finished
        if keeps_replay:
            state_checkpoints.save(self._select_seeds(self.state, run), run.summary)
        self._saved_steps[run] = run.summary["step"]
        if self._is_writer:
            run.directory.write_summary(run.summary)
            run.snapshots.delete_previous_best()
        if not keeps_replay:
            state_checkpoints.clear()

    def _select_seeds(self, tree: PyTree, run: Run) -> PyTree:
        if len(self.runs) == 1:
            return tree  # including padding seeds, which avoids copying the replay buffer
        return self.layout.gather_seeds(tree, self._seed_slices[run])

    def _repeat_per_seed(self, values: dict[Run, int]) -> Int[np.ndarray, " seeds"]:
        seed_counts = [run.config.seeds for run in self.runs]
        return np.repeat([values.get(run, 0) for run in self.runs], seed_counts)

    def _get_min_step(self) -> int:
        return min(run.summary["step"] for run in self.runs)

    def _format_missing_directory(self, run: Run) -> str:
        cause = f"{run.directory.path} was deleted or moved to another file system."
        return f"{cause} {self._format_lost_steps(run)}"

    def _format_lost_steps(self, run: Run) -> str:
        return (
            f"Training from step {self._saved_steps[run]:,} to step {run.summary['step']:,} "
            "is not saved, and resuming repeats it."
        )

    def _format_progress(self) -> str:
        summaries = [run.summary for run in self.runs]
        seconds = sum(summary["train_s"] for summary in summaries)
        env_steps = sum(summary["env_steps"] for summary in summaries)
        text = f"{env_steps / seconds if seconds else 0:,.0f} steps/s"
        for key, template in (("win_rate", ", win rate {:.0%}"), ("return", ", return {:.3g}")):
            values = [summary[key] for summary in summaries if summary[key] is not None]
            text += template.format(max(values)) if values else ""
        return text
