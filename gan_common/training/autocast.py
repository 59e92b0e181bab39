"""Mixed precision for every network that a turn calls, such as a frozen teacher or the layers behind `vae.decode`.

Autocast around the whole loop would be shorter, but the losses would lose their float32, and `BCELoss` refuses it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gan_common._internal.private_names import is_in_a_checkpoint, is_in_an_autocast_block


class Autocast:
    """Treats the outermost call of any module with weights as Accelerate treats a prepared model's."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._hook: RemovableHandle | None = None
        self._call = ExitStack()  # open while such a module runs

    @contextmanager
    def for_any_network(self) -> Iterator[None]:
        with self.watching(self._accelerator.mixed_precision != "no"), self._call:
            yield

    @contextmanager
    def watching(self, is_on: bool) -> Iterator[None]:
        was_on = self._hook is not None
        self._switch(is_on)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, is_on: bool) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = register_module_forward_pre_hook(self._before) if is_on else None

    def _before(self, module: nn.Module, inputs: Any) -> None:
        """A script's own `torch.autocast` block, on or off, has the last word."""
        if torch.compiler.is_compiling() or is_in_an_autocast_block() or is_in_a_checkpoint():
            return
        if next(module.parameters(), None) is not None:
            self._call.enter_context(self.watching(False))  # so its layers pay nothing for the hook
            self._call.enter_context(self._accelerator.autocast())
            self._call.enter_context(module.register_forward_hook(self._after, always_call=True))

    def _after(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        self._call.close()
        return convert_to_fp32(output)
