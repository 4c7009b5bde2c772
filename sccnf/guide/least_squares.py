"""A start that is linear in each node's inverse parents, fitted to simulations."""

import torch
from torch import Tensor, nn

from sccnf.guide.scaling import robust_moments

_REWEIGHTINGS = 4
_MOST_SAMPLES = 20_000


class LeastSquares(nn.Module):
    """Exact for a linear Gaussian model, and no worse than the prior where nothing is linear."""

    coefficients: Tensor
    scale: Tensor

    def __init__(self, families: int, features: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(families, features + 1, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(families, 1, dtype=torch.float64))

    def fit(self, features: Tensor, targets: Tensor, families: Tensor) -> None:
        """``features`` is (nodes, features, sets), the latent parents first; all values are standardised."""
        for family in families.unique().tolist():
            x = features[families == family].permute(2, 0, 1).flatten(0, 1)[:_MOST_SAMPLES]
            y = targets[families == family].T.flatten()[:_MOST_SAMPLES]
            # A constant feature adds nothing to the intercept, and its slope would record its value.
            used = torch.cat([(x != x[:1]).any(0), x.new_ones(1, dtype=torch.bool)])
            x = torch.cat([x, torch.ones_like(x[:, :1])], 1)[:, used]
            if len(x) < 4 * x.shape[1]:
                continue
            # Weights that keep a heavy tail's few huge values from deciding the fit.
            calm = weights = 1 / (x.square().mean(1) / 9).clamp(min=1)
            for _ in range(_REWEIGHTINGS):
                weighted = x * weights[:, None]
                gram = weighted.T @ x
                fitted = torch.linalg.solve_ex(gram + torch.diag(1e-10 * gram.diagonal()), weighted.T @ y).result
                residual = y - x @ fitted
                spread = robust_moments(residual)[1]
                weights = calm / (residual / (3 * spread)).square().clamp(min=1)
            if fitted.isfinite().all() and spread < 1:
                self.coefficients[family, used], self.scale[family] = fitted, spread

    def forward(self, data_features: Tensor, families: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The offset for each data set, the slopes on the latent parents, and the scale."""
        slopes, on_data, constant = self.coefficients[families, :, None].tensor_split(
            [-1 - data_features.shape[1], -1], 1
        )
        return constant[:, 0] + (on_data * data_features).sum(1), slopes, self.scale[families]
