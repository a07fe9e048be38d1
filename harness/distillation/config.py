"""The settings of a distillation run."""

import math
from dataclasses import dataclass, replace

from harness.errors import HarnessError

OBJECTIVES = ("gram", "class-token", "classification")
RECIPES = ("ours", "study")


@dataclass(frozen=True)
class _RecipeDefaults:
    weights: dict[str, float]  # by objective, for those that have a distillation term
    learning_rate: float
    blocks: int


@dataclass(frozen=True)
class DistillationConfig:
    """The fields are keyword arguments of `harness.distill`, whose docstring describes them."""

    objective: str = "gram"
    recipe: str = "ours"
    self_label: bool = False
    streaming: bool = False
    max_steps: int | None = None
    batch_size: int = 8
    accumulate: int = 1
    size: int = 224
    seed: int = 0
    # `resolve_defaults` sets the remaining fields, whose defaults depend on `recipe` and `self_label`.
    weight: float | None = None
    epochs: float | None = None
    learning_rate: float | None = None
    blocks: int | None = None
    teacher_tap: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("recipe", RECIPES), ("objective", OBJECTIVES)):
            if (value := getattr(self, name)) not in choices:
                raise HarnessError(f"--{name} ({name}=) must be one of {', '.join(choices)}, got {value!r}.")
        for name in ("weight", "epochs", "max_steps", "batch_size", "accumulate", "learning_rate", "size", "blocks"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise HarnessError(f"--{name.replace('_', '-')} ({name}=) must be positive and finite, got {value}.")
        if self.streaming and not self.max_steps:
            raise HarnessError(
                "--streaming (streaming=True) requires --max-steps (max_steps=), because a stream's length is unknown."
            )

    def resolve_defaults(self, *, self_label: bool, depth: int, teacher_has_keys: bool = False) -> "DistillationConfig":
        """Return a copy with the defaults applied, for a student with `depth` blocks."""
        if self.blocks and self.blocks > depth:
            raise HarnessError(f"--blocks (blocks=) must be at most {depth}, the student's depth, got {self.blocks}.")
        if self.recipe == "study":
            if not depth:
                raise HarnessError(
                    "--recipe (recipe=) 'study' trains the last block, but no list of blocks was found in the student."
                )
            defaults = _RecipeDefaults({"gram": 10, "class-token": 10}, 5e-4, 1)
        elif self_label:
            defaults = _RecipeDefaults({"gram": 2.5, "class-token": 5}, 1e-3, math.ceil(depth / 12))
        else:
            defaults = _RecipeDefaults({"gram": 100, "class-token": 10}, 1e-4, depth)
        default_weight = defaults.weights.get(self.objective)
        config = replace(self, self_label=self_label)
        default_tap = "key" if config.has_cell_term and teacher_has_keys else "tokens"
        return replace(
            config,
            weight=(self.weight or default_weight) if default_weight else None,
            epochs=self.epochs or (16 if self_label else 3),
            learning_rate=self.learning_rate or defaults.learning_rate,
            blocks=self.blocks or defaults.blocks or None,
            teacher_tap=(self.teacher_tap or default_tap) if self.objective == "gram" else "tokens",
        )

    @property
    def has_cell_term(self) -> bool:
        return self.recipe == "ours" and self.objective == "gram" and self.self_label
