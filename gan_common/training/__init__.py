"""Batches and their dealing, players and their turns, layout-safe layers, and the average of a network."""

from gan_common.training.batch import Batch, MicroBatch, Step
from gan_common.training.conversion import layout_safe
from gan_common.training.ema import EMA
from gan_common.training.player import Player
from gan_common.training.schedules import ScheduleName, lr_schedule
from gan_common.training.streams import Stream, normal, uniform

__all__ = [
    "EMA",
    "Batch",
    "MicroBatch",
    "Player",
    "ScheduleName",
    "Step",
    "Stream",
    "layout_safe",
    "lr_schedule",
    "normal",
    "uniform",
]
