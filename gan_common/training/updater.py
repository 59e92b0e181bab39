"""From a finished gradient to new weights: unscale, clip, and step or skip, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor, nn


class Updater:
    """An optimizer with a loss scale of its own."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device, fp16: bool, max_norm: float
    ) -> None:
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(device.type, enabled=fp16)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self.parameters: list[Tensor] = [each for group in optimizer.param_groups for each in group["params"]]
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        self._max_norm = max_norm

    def step(self, rate_factor: float) -> Tensor:
        """Update the weights unless the gradient is not finite, and return its norm before clipping."""
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        if self._max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self._max_norm, norm)
        # Every rank holds the same summed gradient, so all of them skip together.
        skip = ~norm.isfinite()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False) and not skip.is_mps:
            vars(self.optimizer)["found_inf"] = skip.float()  # fused optimizers read this on the device, except on MPS
            self.optimizer.step()
        elif not skip:
            self.optimizer.step()
        self.scaler.update()
        self.skipped += skip
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skip
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": {self._names[parameter]: state for parameter, state in self.optimizer.state.items()},
            "loss_scale": self.scaler.state_dict(),
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_index = {
            index: {key: _laid_out_like(parameter, value) for key, value in state["optimizer"][name].items()}
            for index, parameter in enumerate(self.parameters)
            if (name := self._names[parameter]) in state["optimizer"]
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": by_index})
        if state["loss_scale"]:  # empty unless the checkpoint was made in fp16
            self.scaler.load_state_dict(state["loss_scale"])
        self.skipped.copy_(state["skipped"])
        self.skipped_in_a_row.copy_(state["skipped_in_a_row"])


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Fused optimizers pair elements by their place in memory, so a channels-last weight needs channels-last state."""
    if isinstance(value, Tensor) and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value
