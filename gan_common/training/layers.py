"""BatchNorm and dropout that give each sample the same result on any layout. They keep the plain layers' keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from gan_common.files import digest
from gan_common.messages import UserError
from gan_common.training.place import current_place


class GroupedBatchNorm(_BatchNorm):
    """Normalises each run of `group_size` samples by itself (ghost batch norm, Hoffer et al. 2017).

    Training leaves the running statistics alone, because they would depend on which groups a process saw.
    """

    group_size: int
    measuring = False

    @property
    def uses_batch_statistics(self) -> bool:
        return self.training or self.running_mean is None

    def forward(self, input: Tensor) -> Tensor:
        if self.measuring or not self.uses_batch_statistics:
            return super().forward(input)
        rows = self._rows_per_group(len(input))
        if len(input) > rows and len(input) % rows == 0 and (input.is_cuda or torch.compiler.is_compiling()):
            return self._all_at_once(input, rows)
        groups = input.split(rows)
        normalised = [F.batch_norm(group, None, None, self.weight, self.bias, True, eps=self.eps) for group in groups]
        return torch.cat(normalised) if len(normalised) > 1 else normalised[0]

    def _all_at_once(self, input: Tensor, rows: int) -> Tensor:
        """Each group as one tall sample, for a few kernels however many there are. On a CPU the loop is faster."""
        channels_last, channels = input.movedim(1, -1), input.shape[1]
        tall = channels_last.reshape(len(input) // rows, -1, 1, channels).movedim(-1, 1)
        normalised = F.group_norm(tall, channels, self.weight, self.bias, self.eps)
        output = normalised.movedim(1, -1).reshape(channels_last.shape).movedim(-1, 1)
        return output.to(input.dtype, copy=True)  # an in-place activation on a view has a costly backward pass

    def _rows_per_group(self, rows: int) -> int:
        place = current_place()
        if place is None:
            return self.group_size
        if place.group_size % self.group_size:
            raise UserError(
                "A BatchNorm layer that no tracked player held in train mode at step 1 is using batch statistics. "
                "Call .eval() on it, or make it part of a player before the loop starts."
            )
        # A source with a batch size of its own may put fewer samples into a group.
        in_group = rows // place.group_count
        return self.group_size if in_group % self.group_size == 0 else in_group

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"


class KeyedDropout(_DropoutNd):
    """Draws each group's mask from that group's place in the global batch."""

    whole_channels = True

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        place = current_place()
        if place is None:
            raise UserError("Dropout ran in train mode outside a turn, where it has no key. Call .eval() first.")
        if len(input) not in map(len, place.tensors):
            raise UserError(
                f"Dropout got {len(input)} rows, which are not the samples of this micro-batch, so it can't key "
                "its masks. Keep samples on the first axis, and call the network once per tensor, not on a torch.cat."
            )
        sample_shape = (input.shape[1], *[1] * (input.ndim - 2)) if self.whole_channels else input.shape[1:]
        shape = (len(input) // len(place.groups), *sample_shape)
        call, generator = next(place.random_calls), torch.Generator(input.device)
        noise = []
        for group in place.groups:
            generator.manual_seed(int(digest(*place.key, call, group)[:15], 16))
            noise.append(torch.rand(shape, generator=generator, dtype=torch.float32, device=input.device))
        kept = input * (torch.cat(noise) >= self.p)
        return kept / (1 - self.p) if self.p < 1 else kept


class GroupedBatchNorm1d(GroupedBatchNorm, nn.BatchNorm1d): ...


class GroupedBatchNorm2d(GroupedBatchNorm, nn.BatchNorm2d): ...


class GroupedBatchNorm3d(GroupedBatchNorm, nn.BatchNorm3d): ...


class GroupedBatchNormNd(GroupedBatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do, as for the SyncBatchNorm that this replaces."""


class KeyedElementDropout(KeyedDropout, nn.Dropout):
    whole_channels = False


class KeyedDropout1d(KeyedDropout, nn.Dropout1d): ...


class KeyedDropout2d(KeyedDropout, nn.Dropout2d): ...


class KeyedDropout3d(KeyedDropout, nn.Dropout3d): ...


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: GroupedBatchNorm1d,
    nn.BatchNorm2d: GroupedBatchNorm2d,
    nn.BatchNorm3d: GroupedBatchNorm3d,
    nn.SyncBatchNorm: GroupedBatchNormNd,
    nn.Dropout: KeyedElementDropout,
    nn.Dropout1d: KeyedDropout1d,
    nn.Dropout2d: KeyedDropout2d,
    nn.Dropout3d: KeyedDropout3d,
}
