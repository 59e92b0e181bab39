"""Players and their turns, batches, and the average of a network. It needs torch, Accelerate and NumPy alone."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.training.batch import Batch
    from gan_common.training.ema import EMA
    from gan_common.training.history_pool import HistoryPool
    from gan_common.training.layers import KeyedNoise, in_one_call, layout_safe
    from gan_common.training.muon import adam
    from gan_common.training.player import Player
    from gan_common.training.players import Players
    from gan_common.training.randomness import repeatable
    from gan_common.training.schedules import ScheduleName, lr_schedule
    from gan_common.training.signature import generate
    from gan_common.training.step import MicroBatch, Step
    from gan_common.training.streams import Draw, Stream, keyed_rng, normal, positions, uniform
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "EMA",
    "Batch",
    "Draw",
    "HistoryPool",
    "KeyedNoise",
    "MicroBatch",
    "Player",
    "Players",
    "ScheduleName",
    "Step",
    "Stream",
    "adam",
    "generate",
    "in_one_call",
    "keyed_rng",
    "layout_safe",
    "lr_schedule",
    "normal",
    "positions",
    "repeatable",
    "uniform",
]
