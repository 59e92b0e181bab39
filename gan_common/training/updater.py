"""From a finished gradient to new weights: unscale, clip, and step at the scheduled rate or skip."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError, words
from gan_common._internal.precision import best_low_precision
from gan_common._internal.private_names import can_skip_on_device

_STEPS_BETWEEN_LOOKS = 10  # at the skips, for which the host has to wait
_MOST_SKIPS_IN_A_ROW = 40  # fp16 may need 16 at the start, to halve its way down to a scale that fits
_SMALLEST_LOSS_SCALE = 2**-10


class Updater:
    """An optimizer with a loss scale of its own."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device, fp16: bool, max_norm: float
    ) -> None:
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(device.type, enabled=fp16)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self._network = network
        self._first_groups = copy.deepcopy(self._groups())
        self._max_norm = max_norm
        self._is_stepping = False
        optimizer.register_step_pre_hook(self._refuse_a_second_step)
        self.latest_rate: float | Tensor = 0.0

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def has_scheduler(self) -> bool:
        return "initial_lr" in self.optimizer.param_groups[0]  # torch's schedulers leave this mark

    def step(self, rate_factor: float) -> Tensor:
        """Update the weights unless the gradient is not finite, and return its norm before clipping."""
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        if self._max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self._max_norm, norm)
        # Every rank holds the same summed gradient, so all of them skip together.
        skip = ~(norm < math.inf)  # NaN compares false
        with self._rates_times(rate_factor):
            if can_skip_on_device(self.optimizer) and not skip.is_mps:
                vars(self.optimizer)["found_inf"] = skip.float()  # fused optimizers read this on the device, not on MPS
                self.optimizer.step()
                del vars(self.optimizer)["found_inf"]
            elif not skip:
                self.optimizer.step()
        self.scaler.update()
        self.skipped += skip
        torch.addcmul(skip, skip, self.skipped_in_a_row, out=self.skipped_in_a_row)  # one more, or back to 0
        return norm

    def require_working(self, name: str, step: int) -> None:
        if step % _STEPS_BETWEEN_LOOKS:
            return
        skips, scale = int(self.skipped_in_a_row), self.scaler.get_scale()
        if skips < _MOST_SKIPS_IN_A_ROW and scale >= _SMALLEST_LOSS_SCALE:
            return
        cause = f"loss scale has collapsed to {scale:.0e}" if scale < 1 else f"last {skips} gradients were not finite"
        wider = "bf16" if best_low_precision() == "bf16" else "no"
        raise UserError(
            f"Stopped at step {step}: {name}'s {cause}. No such update reached the weights.\n"
            f"Try a lower learning rate or gradient clipping, or {words().mixed_precision} {wider} in place of fp16."
        )

    def report(self) -> dict[str, float]:
        report = {"lr": float(self.latest_rate), "skipped": int(self.skipped)}
        return report | ({"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {})

    def state_dict(self) -> dict[str, Any]:
        names = self._names()
        return {
            "optimizer": {names[parameter]: state for parameter, state in self.optimizer.state.items()},
            "param_groups": self._changes_to_groups(),
            "loss_scale": self.scaler.state_dict(),
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        names = self._names()
        by_index = {
            index: {key: _laid_out_like(parameter, value) for key, value in state["optimizer"][name].items()}
            for index, parameter in enumerate(self.parameters)
            if (name := names[parameter]) in state["optimizer"]
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": by_index})
        if changes := state.get("param_groups"):
            if len(changes) != len(self.optimizer.param_groups):
                raise ValueError(f"its optimizer had {len(changes)} parameter group(s), and now has another number")
            for group, changed in zip(self.optimizer.param_groups, changes, strict=True):
                group.update(changed)
        if state["loss_scale"]:  # empty unless the checkpoint was made in fp16
            self.scaler.load_state_dict(state["loss_scale"])
        self.skipped.copy_(state["skipped"])
        self.skipped_in_a_row.copy_(state["skipped_in_a_row"])

    @contextmanager
    def _rates_times(self, factor: float) -> Iterator[None]:
        """The optimizer's own rates are put back afterwards, so a scheduler or the script may change them."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate if factor == 1 else rate * factor
        self.latest_rate = copy.deepcopy(groups[0]["lr"])
        if self.skipped.is_cuda and torch.get_default_dtype() == torch.float32:  # as a CUDA graph's rates are rounded
            for group in filter(lambda group: isinstance(group["lr"], float), groups):
                group["lr"] = float(np.float32(group["lr"]))
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _refuse_a_second_step(self, *_: object) -> None:
        if not self._is_stepping and any(parameter.grad is not None for parameter in self.parameters):
            raise UserError("A player's optimizer steps by itself, at the end of its turn. Remove the step() call.")

    def _names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self._network.named_parameters()}

    def _groups(self) -> list[dict[str, Any]]:
        return [{key: group[key] for key in group if key != "params"} for group in self.optimizer.param_groups]

    def _changes_to_groups(self) -> list[dict[str, Any]]:
        """Only what has changed during the run, so that the rest follows the script of the launch that continues it."""
        return [
            {key: value for key, value in group.items() if key not in first or value != first[key]}
            for group, first in zip_longest(self._groups(), self._first_groups, fillvalue=dict[str, Any]())
        ]


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Fused optimizers pair elements by their place in memory, so a channels-last weight needs channels-last state."""
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value.clone() if isinstance(value, Tensor) else value  # or Adam would count its steps in the caller's state
