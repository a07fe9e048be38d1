"""Log scores while `transformers.Trainer` trains."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from harness.backbones.libraries.image_processor import measure_normalization
from harness.backbones.loading import load_backbone
from harness.backbones.options import BackboneOptions
from harness.data.locate import DatasetLike, open_dataset
from harness.errors import DatasetError, HarnessError
from harness.evaluation import select_scores
from harness.runtime.processes import ProcessGroup
from harness.stored_strings import NormalizationOrigin

from .backbones import evaluate


class GroupingCallback(TrainerCallback):
    """At each evaluation, score the trainer's model and log `eval_<score>`.

        trainer.add_callback(harness.GroupingCallback(trainer))

    In a distributed run, rank 0 computes the scores and every rank receives them. A failure to score or to save becomes
    a warning, so that training continues.

    Args:
        trainer: The `transformers.Trainer` whose model is scored.
        scores: The names or titles of the scores to compute.
        dataset: As for `evaluate`.
        out: The directory under which each result gets a subdirectory. The default is `two-dot-results` in the
            trainer's `output_dir`.
        **options: The other options of `evaluate`, except `step`. By default, `name` is the name of the trainer's
            `output_dir`, and `mean` and `std` come from its image processor, if it has one.

    Raises:
        BackboneError: The model cannot be loaded or fails the self-check.
        DatasetError: The dataset cannot be built or opened.
        HarnessError: `trainer` has another type, the model is sharded by FSDP or DeepSpeed ZeRO stage 3, or a score
            or backbone option is invalid.
    """

    def __init__(
        self,
        trainer: Any,
        *,
        scores: str | Iterable[str] = "object_centricity",
        dataset: DatasetLike = None,
        out: str | Path | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise HarnessError(
                f"`trainer` must be a transformers.Trainer, not {type(trainer).__module__}.{type(trainer).__name__}. "
                "With Lightning, call harness.evaluate in on_validation_epoch_end, as docs/training-runs.md shows."
            )
        if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
            raise HarnessError(
                "`trainer` shards its model (FSDP or DeepSpeed ZeRO stage 3), so one process cannot score it. Score "
                "its saved checkpoints instead."
            )
        trainer_directory = Path(trainer.args.output_dir)
        self._trainer, self._has_training_ended = trainer, False
        self._processes = ProcessGroup(trainer.args.process_index, trainer.args.world_size)
        self._score_names = [score.name for score in select_scores(scores, quick=False)]
        self._output_directory = out or trainer_directory / "two-dot-results"
        self._options: dict[str, Any] = {"name": trainer_directory.resolve().name} | options
        processor = getattr(trainer.processing_class, "image_processor", trainer.processing_class)
        if "mean" not in options and hasattr(processor, "do_rescale"):
            normalization = measure_normalization(processor, NormalizationOrigin.USER)
            channel_step = -1 if normalization.is_bgr else 1
            self._options |= {"mean": normalization.mean[::channel_step], "std": normalization.std[::channel_step]}

        def validate_inputs() -> None:
            """Open the dataset and load the model, so that a persistent error is raised before training starts."""
            self._dataset = open_dataset(dataset)
            backbone_options = {
                key: value for key, value in self._options.items() if key in BackboneOptions.__annotations__
            }
            load_backbone(trainer.model, **backbone_options)

        self._processes.run_on_main("check", validate_inputs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_training_ended = False
        # Callbacks such as early stopping read `metrics` in `on_evaluate`, so this one must run before them.
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_training_ended = True

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        # The trainer may have restored the best checkpoint, whose scores must not be stored under the last step.
        output_directory = None if self._has_training_ended and args.load_best_model_at_end else self._output_directory
        logs = self._processes.run_on_main("score", lambda: self._compute_logs(state.global_step, output_directory))
        # `metric_for_best_model` requires its key, and never selects NaN.
        metrics.update({f"eval_{name}": math.nan for name in self._score_names} | logs)
        if logs:
            should_log = control.should_log
            self._trainer.log(logs)
            control.should_log = should_log

    def _compute_logs(self, step: int, output_directory: str | Path | None) -> dict[str, float]:
        try:
            result = evaluate(
                self._trainer.model,
                scores=self._score_names,
                step=step,
                dataset=self._dataset,
                out=output_directory,
                **self._options,
            )
        except (HarnessError, DatasetError, OSError) as error:  # such as a full disk, which must not abort training
            logs = {} if output_directory is None else self._compute_logs(step, None)
            if logs or output_directory is None:
                outcome = "The grouping scores were not saved" if logs else "No grouping scores"
                warnings.warn(f"{outcome} at step {step}: {error}", stacklevel=1)
            return logs
        return {f"eval_{name}": value for name, value in result.metrics().items()}
