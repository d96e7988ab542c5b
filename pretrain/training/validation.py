"""The validator scores the weights on held-out data, counts --patience, and writes the best and the final model."""

import math
from dataclasses import dataclass, field

from loguru import logger

from pretrain import files
from pretrain.backend.engine import Engine
from pretrain.checkpoint import checkpoints, exports
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.tasks.base import Examples, Task
from pretrain.training.health import Health
from pretrain.training.reporting import Reporter


@dataclass
class Validator:
    task: Task
    engine: Engine
    state: TrainerState
    ctx: DistContext
    reporter: Reporter
    saver: Saver
    health: Health
    examples: Examples = field(default_factory=list)  # of the last validation

    def __post_init__(self) -> None:
        self._run = self.reporter.run

    def validate(self) -> None:
        task, state = self.task, self.state
        with self.engine.evaluating(task.forward_options(state.step, state.furthest_share, validating=True)) as model:
            result = task.validate(model, self.ctx, state.validated_share)
        is_learning = task.load_best_model_at_end and self.health.judge_finetuning(result)
        best_score = math.inf if state.best_score is None else state.best_score
        is_best = state.diverged_at is None and result.score < best_score
        self.reporter.log_validation(result, is_best)
        state.validated_step, self.examples = state.step, result.examples
        is_stalled = not (is_best or is_learning) and task.is_validated_as_trained(state.step, state.validated_share)
        state.validations_without_gain = state.validations_without_gain + 1 if is_stalled else 0
        if is_best:
            self.saver.wait()  # that checkpoint may need the best model that is about to go
            with self.ctx.synchronized(), checkpoints.writing(f"{layout.BEST_MODEL}/", self._run):
                if self.ctx.is_main:
                    exports.retire_best(self._run, state.best_step)
            state.best_score, state.best_step = result.score, state.step
            self._save_model(layout.BEST_MODEL)

    def replace_a_lost_best(self) -> None:
        """A run that ends with its best model needs one, so the next validation takes a lost one's place."""
        if self.task.load_best_model_at_end and not self._has_best():
            self.state.best_score = self.state.validated_step = None

    def save_final_model(self) -> None:
        if self.task.load_best_model_at_end and self.state.best_step == 0:
            logger.warning("No validation beat that of step 0, so the model has the weights that the run began with")
        if not (self.task.load_best_model_at_end and self._has_best()):
            self._save_model(layout.FINAL_MODEL)
            return
        with self.ctx.synchronized(), checkpoints.writing(f"{layout.FINAL_MODEL}/", self._run):
            if self.ctx.is_main:
                exports.copy(self._run / layout.BEST_MODEL, self._run / layout.FINAL_MODEL)

    def _has_best(self) -> bool:
        return self.ctx.on_main((self._run / layout.BEST_MODEL).is_dir)

    def _save_model(self, name: str) -> None:
        weights = self.engine.weights()
        with self.ctx.synchronized(), checkpoints.writing(f"{name}/", self._run):
            if self.ctx.is_main:
                with files.replacing_folder(self._run / name) as folder:
                    self.task.save_model(folder, weights, self._run, self.state)
                    exports.write_manifest(folder, self.state.step)
