"""Per-example gradients: their statistics, and clipping. See Note [Factors]."""

from torchext.gradients import rules  # noqa: F401 (importing registers them)
