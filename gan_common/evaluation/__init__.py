"""Scores through torch-fidelity, validation, and grids of pictures: our evaluators, and what they are made of."""

from gan_common.evaluation.adaptation import AdaptationEvaluator
from gan_common.evaluation.evaluator import Evaluator
from gan_common.evaluation.frechet import EvalSettings, FrechetResult, FrechetScore, check_scoring, frechet_distance
from gan_common.evaluation.inputs import FixedInputs
from gan_common.evaluation.items import fixed_subset
from gan_common.evaluation.label_free import bnm, class_ami
from gan_common.evaluation.metrics import feature_distance
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.translation import TranslationEvaluator
from gan_common.evaluation.validation import validate

__all__ = [
    "AdaptationEvaluator",
    "EvalSettings",
    "Evaluator",
    "FixedInputs",
    "FrechetResult",
    "FrechetScore",
    "TranslationEvaluator",
    "bnm",
    "check_scoring",
    "class_ami",
    "feature_distance",
    "fixed_subset",
    "frechet_distance",
    "picture_grid",
    "validate",
]
