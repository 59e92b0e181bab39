"""Scores through torch-fidelity, validation, and grids of pictures: our evaluators, and what they are made of."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.adaptation.evaluator import AdaptationEvaluator, bnm, class_ami
    from gan_common.evaluation.base import BaseEvaluator
    from gan_common.evaluation.frechet import EvalSettings, FrechetScore, check_scoring, frechet_distance
    from gan_common.evaluation.generation import Evaluator
    from gan_common.evaluation.metrics import check_copying, feature_distance
    from gan_common.evaluation.pictures import picture_grid
    from gan_common.evaluation.scorer import FrechetResult
    from gan_common.evaluation.validation import FixedInputs, fixed_subset, validate
    from gan_common.segmentation.evaluator import SegmentationEvaluator
    from gan_common.translation.evaluator import TranslationEvaluator
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "AdaptationEvaluator",
    "BaseEvaluator",
    "EvalSettings",
    "Evaluator",
    "FixedInputs",
    "FrechetResult",
    "FrechetScore",
    "SegmentationEvaluator",
    "TranslationEvaluator",
    "bnm",
    "check_copying",
    "check_scoring",
    "class_ami",
    "feature_distance",
    "fixed_subset",
    "frechet_distance",
    "picture_grid",
    "validate",
]
