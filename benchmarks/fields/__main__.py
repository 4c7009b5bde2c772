from benchmarks.fields.anchors import anchors
from benchmarks.fields.digits import digits
from benchmarks.fields.dimensions import quality_against_d
from benchmarks.fields.mixture import mixture
from benchmarks.fields.noise import noise_injection
from benchmarks.fields.norms import norm_against_sigma
from benchmarks.fields.quantisation import quantisation
from benchmarks.fields.samplers import samplers
from benchmarks.fields.study import run
from benchmarks.fields.variance import target_variance

run(
    mixture,
    digits,
    samplers,
    quality_against_d,
    anchors,
    norm_against_sigma,
    quantisation,
    noise_injection,
    target_variance,
)
