"""The forward, backward and symmetric KL between the flow and the posterior, on simulations.

With w = log p(z, x) - log q(z | x), they are E_p w - log p(x), log p(x) - E_q w, and the sum. Choosing by weight
among the true z and some draws of q gives another exact posterior draw, so the weighted mean of w over them all
is unbiased for E_p w, and far less noisy than w(z). The evidence comes from the checked answers.
"""

import math
from typing import Any

import numpy as np
import torch

from sccnf.backends.batching import sets_at_once
from sccnf.cnf.solve import SolverError
from sccnf.diagnostics.trials import Simulations
from sccnf.files.table import Array
from sccnf.guide.examples import Examples, contrast
from sccnf.guide.network import GuideNetwork

_DRAWS = 63
_IMPOSSIBLE = -1e29  # a contrast writes a number below this for log 0


def divergences(network: GuideNetwork, simulations: Simulations, log_evidence: Array) -> dict[str, Any]:
    """Monte Carlo estimates of the KL divergences between the flow and the true posterior.

    They use the first simulations, as many as have an entry in ``log_evidence``. NaN there marks one without an
    answer.
    """
    under_p, under_q = np.full((2, len(log_evidence)), np.nan)
    for group, u in zip(simulations.table.groups, simulations.u, strict=True):
        chosen = np.flatnonzero(group.rows < len(log_evidence))
        batch = sets_at_once(4 * _DRAWS * network.indices(group.signature).instance.elements, u.device)
        for part in (chosen[start : start + batch] for start in range(0, len(chosen), batch)):
            examples = Examples(network.prepare(group.signature, group.data[:, part]), network.augmented(u[..., part]))
            try:
                w = contrast(network, examples, _DRAWS).log_weights()
            except SolverError:
                continue
            under_p[group.rows[part]] = (w.softmax(0) * w).sum(0).masked_fill(w[0] < _IMPOSSIBLE, math.nan).cpu()
            under_q[group.rows[part]] = torch.where(w < _IMPOSSIBLE, -math.inf, w)[1:].mean(0).cpu()
    return {
        "forward": _average(under_p - log_evidence),
        "backward": _average(log_evidence - under_q),
        "symmetric": _average(under_p - under_q),
    }


def _average(terms: Array) -> dict[str, Any]:
    """A term is infinite where the flow drew a value that the model rules out. The rest are averaged."""
    finite = terms[np.isfinite(terms)]
    is_enough = len(finite) > 1
    return {
        "mean": finite.mean() if is_enough else None,
        "standard_error": finite.std(ddof=1) / math.sqrt(len(finite)) if is_enough else None,
        "median": np.median(finite) if is_enough else None,
        "data_sets": len(finite),
        "infinite": np.isinf(terms).sum(),
    }
