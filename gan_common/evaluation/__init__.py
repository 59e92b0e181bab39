"""Scores through torch-fidelity, and grids of pictures."""

from gan_common.evaluation.adaptation import AdaptationEvaluator
from gan_common.evaluation.evaluator import EvalSettings, Evaluator
from gan_common.evaluation.pictures import picture_grid

__all__ = ["AdaptationEvaluator", "EvalSettings", "Evaluator", "picture_grid"]
