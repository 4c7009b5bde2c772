"""Train the weights of `generator.ppl` as a variational autoencoder, and write them as its constants."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from benchmarks.experiments.digits import SIDE, load_digits
from benchmarks.experiments.study import Study, command, parser
from sccnf.devices import choose_device, seeded
from sccnf.training.loop import fit
from sccnf.training.schedule import Schedule

SOURCE = Path(__file__).with_suffix(".ppl")
HIDDEN_SCALE, PIXEL_SCALE = 0.5, 0.2
_CODE, _FEATURES, _HIDDEN = 6, (8, 7, 7), 2
_BATCH = 64


class Autoencoder(nn.Module):
    """The generator's ``layers``, and an encoder that serves only to train them."""

    score_name = "-ELBO"

    def __init__(self, pictures: Tensor) -> None:
        super().__init__()
        self.pictures = pictures.float()[:, None]
        self.layers = nn.ModuleList(
            [
                nn.Linear(_CODE, math.prod(_FEATURES)),
                nn.Conv2d(_FEATURES[0], _HIDDEN, 1),
                nn.ConvTranspose2d(_HIDDEN, 8, 4, stride=2, padding=1),
                nn.ConvTranspose2d(8, 1, 2, stride=2),
            ]
        )
        self.to_code = nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 64), nn.SiLU(), nn.Linear(64, 2 * _CODE))
        self.to_hidden = nn.Sequential(nn.Conv2d(1, 16, 8, 4, 2), nn.SiLU(), nn.Conv2d(16, 2 * _HIDDEN, 3, 1, 1))

    def log_joint(self, code: Tensor, hidden: Tensor, image: Tensor) -> Tensor:
        """What `generator.ppl` says, in torch's own layers."""
        distributions = (Normal(0 * code, 1), self._hidden_distribution(code), self._image_distribution(hidden))
        return torch.stack(
            [_total(p.log_prob(x)) for p, x in zip(distributions, (code, hidden, image), strict=True)]
        ).sum(0)

    def loss(self, done: float) -> Tensor:
        return self._negative_elbo(self.pictures[torch.randint(len(self.pictures), (_BATCH,))])

    def score(self) -> float:
        return float(self._negative_elbo(self.pictures[: 4 * _BATCH]))

    def constants(self) -> dict[str, np.ndarray]:
        constants = {"hidden_scale": np.array(HIDDEN_SCALE), "pixel_scale": np.array(PIXEL_SCALE)}
        for name, weight in self.layers.state_dict().items():
            layer, kind = name.split(".")
            constants[f"{kind[0]}{int(layer) + 1}"] = weight.double().cpu().numpy()
        return constants

    def _hidden_distribution(self, code: Tensor) -> Normal:
        return Normal(self.layers[1](self.layers[0](code).unflatten(1, _FEATURES).tanh()), HIDDEN_SCALE)

    def _image_distribution(self, hidden: Tensor) -> Normal:
        return Normal(self.layers[3](self.layers[2](hidden).tanh()).sigmoid(), PIXEL_SCALE)

    def _negative_elbo(self, image: Tensor) -> Tensor:
        code, hidden = _normal(self.to_code(image)), _normal(self.to_hidden(image))
        code_cost = _total(kl_divergence(code, Normal(0 * code.loc, 1)))
        hidden_cost = _total(kl_divergence(hidden, self._hidden_distribution(code.rsample())))
        return (code_cost + hidden_cost - _total(self._image_distribution(hidden.rsample()).log_prob(image))).mean()


def _normal(outputs: Tensor) -> Normal:
    loc, log_scale = outputs.chunk(2, 1)
    return Normal(loc, (log_scale - 1).exp(), validate_args=False)


def _total(terms: Tensor) -> Tensor:
    return terms.flatten(1).sum(1)


def trained_constants(study: Study, pictures: Tensor) -> Path:
    """An npz file for `--const`."""
    path, device = study.options.out / f"generator{study.sized('', '-quick')}.npz", choose_device(study.options.device)
    if not (study.options.reuse and path.exists()):
        with seeded(0, device):
            task = Autoencoder(pictures.to(device)).to(device)
            optimizer = torch.optim.Adam(task.parameters(), 5e-3)
            fit(task, optimizer, Schedule(steps=study.sized(4000, 10)), max_gradient_norm=200, progress=False)
        np.savez(path, allow_pickle=False, **task.constants())
    return path


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study("generator", parser(__doc__).parse_args(arguments))
    print(f"sccnf compile {SOURCE} --const {trained_constants(study, load_digits(study)[0])}")


if __name__ == "__main__":
    command(main)
