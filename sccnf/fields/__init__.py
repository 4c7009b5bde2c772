"""Generative models of a user's own data: PFGM++, PFGM, diffusion and flow matching."""

from sccnf.fields.evaluation import Evaluation
from sccnf.fields.features import FeatureNetwork
from sccnf.fields.field import Field
from sccnf.fields.results import Likelihood, Samples
from sccnf.fields.sampling import Sampler
from sccnf.fields.train import train_field

__all__ = ["Evaluation", "FeatureNetwork", "Field", "Likelihood", "Sampler", "Samples", "train_field"]
