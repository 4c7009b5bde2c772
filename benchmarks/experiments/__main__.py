"""Run every experiment with the same options."""

from benchmarks.experiments import deconvolution, mnist, objectives, recipe, sparsity
from benchmarks.experiments.study import command, parser

parser(__doc__).parse_args()
for experiment in (objectives, sparsity, deconvolution, mnist, recipe):
    command(experiment.main)
