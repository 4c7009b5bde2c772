"""Which latents enter a model linearly."""

import pytest

import sccnf
from sccnf.compiler.analysis.linear import linear_latents
from sccnf.compiler.frontend.program import ShapeSignature

HEAD = "const t = [1, 2, 3]\na ~ Normal(0, 1)\nb ~ Normal(0, 1)\nk ~ Normal(0, 1)\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("observe y ~ Normal(a * exp(-k * t) + b, 1)", "ab"),
        ("observe y ~ Normal(a + b * t, exp(k))", "ab"),
        ("observe y ~ Normal(a * b * t + k, 1)", "bk"),
        ("observe y ~ Normal(a / b + k * k, 1)", "a"),
        ("observe y ~ Bernoulli(logits=a + (b if k > 0 else 0))", "ab"),
        ("observe y ~ Censored(Normal(a + tanh(b + k), 1), low=0)", "a"),
        ("observe y ~ Mixture([1, 1], Normal([a, b], exp(k)))", ""),
        ("observe y ~ Normal(a, exp(a + b + k))", ""),
        ("x[0] = a\nfor i in range(3) { x[i + 1] = k * x[i] + b }\nobserve y ~ Normal(x, 1)", "ab"),
        ("z ~ Normal(a + zeros(3), exp(b))\nobserve y ~ Normal(k * z, 1)", "az"),
    ],
)
def test_the_linear_latents(body, expected):
    program = sccnf.compile_source(HEAD + body)._compilation.check(ShapeSignature())
    assert {variable.name for variable in linear_latents(program)} == set(expected)
