"""The network for images: a U-Net with residual blocks and self-attention, for any height and width."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sccnf.fields.layers import Architecture, Embedding, zeroed


class UNet(nn.Module):
    """A U-Net (Ronneberger et al. 2015), in which every block on the way down feeds one on the way up."""

    def __init__(self, shape: tuple[int, ...], outputs: int, conditions: int, size: Architecture) -> None:
        super().__init__()
        self.patch, embedding = size.patch, 4 * size.width
        self.embedding = Embedding(conditions, embedding)
        self.first = nn.Conv2d(shape[0] * size.patch**2, size.width, 3, padding=1)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        skips = [size.width]

        def block(inputs: int, level: int, attends: bool = False) -> _Block:
            pixels = math.prod(math.ceil(side / size.patch / 2**level) for side in shape[1:])
            attends = attends or pixels <= size.attention_size**2
            return _Block(inputs, size.width * size.multipliers[level], embedding, size.dropout, level, attends)

        levels = range(len(size.multipliers))
        for level in levels:
            for _ in range(size.blocks + (level > 0)):  # one more takes in the halved image
                self.down.append(block(skips[-1], level))
                skips.append(size.width * size.multipliers[level])
        channels = skips[-1]
        self.middle = block(channels, levels[-1], attends=True)
        for level in reversed(levels):
            for _ in range(size.blocks + 1):
                self.up.append(block(channels + skips.pop(), level))
                channels = size.width * size.multipliers[level]
        self.norm = _Norm(channels)
        self.last = zeroed(nn.Conv2d(channels, outputs * size.patch**2, 3, padding=1))
        self.gain = zeroed(nn.Linear(embedding, shape[0]))  # a path for each pixel, at full precision

    def forward(self, x: Tensor, noise_code: Tensor, condition: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 is too coarse for the noise level
            embedding = self.embedding(noise_code, condition)
            direct = self.gain(embedding)[:, :, None, None] * x
        height, width = x.shape[2:]
        folded = F.pixel_unshuffle(F.pad(x, (0, -width % self.patch, 0, -height % self.patch)), self.patch)
        hidden = self.first(folded.contiguous(memory_format=torch.channels_last))
        skips, level = [hidden], 0
        for block in self.down:
            if block.level != level:
                hidden, level = F.avg_pool2d(hidden, 2, ceil_mode=True), level + 1
            hidden = block(hidden, embedding)
            skips.append(hidden)
        hidden = self.middle(hidden, embedding)
        for block in self.up:
            skip = skips.pop()
            if hidden.shape[2:] != skip.shape[2:]:
                hidden = F.interpolate(hidden, skip.shape[2:], mode="nearest-exact").to(skip.dtype)
            hidden = block(torch.cat([hidden, skip], 1), embedding)
        output = F.pixel_shuffle(self.last(F.silu(self.norm(hidden))), self.patch)[:, :, :height, :width]
        return output.to(x.dtype) + F.pad(direct, (0, 0, 0, 0, 0, output.shape[1] - x.shape[1]))

    def inner_weights(self) -> Iterator[Tensor]:
        """The weights to quantise: convolutions and attention below the top level, as in PFGM++."""
        for block in self.modules():
            if isinstance(block, _Block) and block.level > 0:
                yield from (layer.weight for layer in block.modules() if isinstance(layer, nn.Conv2d))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding: int, dropout: float, level: int, attends: bool) -> None:
        super().__init__()
        self.level, self.dropout = level, dropout
        self.inner_norm, self.inner = _Norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(embedding, 2 * outputs)
        self.outer_norm, self.outer = _Norm(outputs), zeroed(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.attention = _Attention(outputs) if attends else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        hidden = self.outer_norm(self.inner(F.silu(self.inner_norm(x))))
        hidden = F.dropout(F.silu(hidden * (1 + scale) + shift), self.dropout, self.training)
        return self.attention(self.skip(x) + self.outer(hidden))


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = channels // 64 if channels % 64 == 0 else 1
        self.norm = _Norm(channels)
        self.project_in = nn.Conv2d(channels, 3 * channels, 1)
        self.project_out = zeroed(nn.Conv2d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        rows, channels, height, width = x.shape
        tokens = self.project_in(self.norm(x)).permute(0, 2, 3, 1).contiguous()
        query, key, value = tokens.view(rows, height * width, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return x + self.project_out(mixed.reshape(rows, height, width, channels).permute(0, 3, 1, 2))


class _Norm(nn.GroupNorm):
    """Group normalisation that stays in its input's dtype. Its kernel sums in float32 either way."""

    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(32, max(1, channels // 4), channels), channels)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
            return F.group_norm(input, self.num_groups, weight, bias, self.eps)
