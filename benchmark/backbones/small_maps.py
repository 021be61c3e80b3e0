"""Convolutions on maps of a few pixels, as one matrix product.

On a CPU, torch's own kernel spends most of its time there on rearranging the weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_OUTPUT_PIXELS = 4


class SmallMapConv2d(nn.Conv2d):
    def forward(self, inputs: Tensor) -> Tensor:
        down, across = self.stride
        rows, columns = (inputs.shape[-2] - 1) // down + 1, (inputs.shape[-1] - 1) // across + 1
        if rows * columns > MAX_OUTPUT_PIXELS or inputs.ndim != 4:
            return super().forward(inputs)
        padded = F.pad(inputs.permute(0, 2, 3, 1), [0, 0, 1, 1, 1, 1])
        taps = [
            padded[:, top::down, left::across][:, :rows, :columns] for top in range(3) for left in range(3)
        ]
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(taps, dim=3), weight, self.bias).permute(0, 3, 1, 2)


def speed_up_small_maps(module: nn.Module) -> None:
    for part in module.modules():
        if type(part) is nn.Conv2d:
            shape = (part.kernel_size, part.padding, part.dilation, part.groups, part.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                part.__class__ = SmallMapConv2d
