"""Seeded random programs. Any ``COVERING`` consecutive seeds use every distribution, function and construct."""

import re

import numpy as np

COVERING = 16
ROWS = 5

# In a template, R stands for any real expression, P for a positive one, and Q for one between 0 and 1.
CONTINUOUS = [
    *(f"{name}(R, P)" for name in ("Normal", "Cauchy", "Laplace", "Logistic", "Gumbel")),
    *(f"{name}(P)" for name in ("HalfNormal", "HalfCauchy", "Exponential", "Chi2")),
    *(f"{name}(P, P)" for name in ("Gamma", "InverseGamma", "Weibull", "Rician", "Pareto", "Beta")),
    "StudentT(2 + P, R, P)",
    "LogNormal(R, Q)",
    "Uniform(-P, P)",
    "VonMises(R, P)",
    "Truncated(Normal(R, P), low=-P, high=P)",
    "Truncated(Gamma(P, P), high=1 + P)",
    "Truncated(StudentT(2 + P, R, P), low=R)",
    "Truncated(Beta(P, P), low=Q / 2)",
    "Truncated(Weibull(P, P), low=Q)",
]
ONLY_OBSERVED = [
    "Bernoulli(Q)",
    "Bernoulli(logits=R)",
    "Binomial(12, Q)",
    "BetaBinomial(P, P, 7)",
    "Poisson(5 * P)",
    "Geometric(Q)",
    "NegativeBinomial(P, logits=R)",
    "GammaPoisson(P, P)",
    "Truncated(Poisson(P), low=1)",
    "Censored(LogNormal(R, P), low=0.8)",
    "Censored(Gamma(P, P), low=0.3, high=2)",
    "Censored(Binomial(9, Q), high=5)",
    "Censored(Truncated(Logistic(R, P), low=-2), high=0.5)",
    "Censored(NegativeBinomial(P, Q), low=1)",
]
VECTORS = [
    "Dirichlet([P, P, P])",
    "MultivariateNormal([R, R, R], eye(3) * P + Q)",
    "MultivariateNormal([R, R], precision_matrix=eye(2) + Q)",
    "MultivariateNormal([R, R], scale_tril=[[P, 0], [R, P]])",
    "LKJ(3, P)",
    "LKJCholesky(3, P)",
    "Ordered(Normal(R * ones(3), P))",
    "Ordered(Gamma(P * ones(2), P))",
    "Mixture([Q, Q], Normal([R, R], [P, P]))",
    "Mixture([Q, Q, Q], Gamma([P, P, P], P))",
]
OBSERVED_VECTORS = ["Categorical([Q, Q, Q, Q])", "Categorical(logits=[R, R])", "Multinomial(8, logits=[R, R, R])"]
_OF_REALS = (
    "abs sign floor ceil round square exp exp2 expm1 exprel sin cos sinc sinh cosh tanh arctan arcsinh expit "
    "log_expit softplus relu erf erfc erfcx ndtr log_ndtr i0 i0e i1 i1e"
)
_OF_VECTORS = "sum prod mean max min var std norm logsumexp"
FUNCTIONS = [
    *(f"{name}(R)" for name in _OF_REALS.split()),
    *(f"{name}(P)" for name in ("sqrt", "reciprocal", "log", "log2", "log10", "log1p", "gammaln", "digamma")),
    *(f"{name}(Q)" for name in ("tan", "arcsin", "arccos", "arctanh", "logit", "erfinv", "ndtri")),
    *(f"{name}(R, P)" for name in ("logaddexp", "xlogy", "mod", "hypot", "maximum", "minimum", "arctan2")),
    *(f"{name}([R, R, R, R, R])" for name in _OF_VECTORS.split()),
    *(f"{name}([R, R, R, R])[2]" for name in ("cumsum", "cumprod", "softmax", "log_softmax", "sort")),
    *("arccosh(1 + P)", "P ** R", "R / P", "R ** 3", "2 ** R", "clip(R, -Q, Q)", "where(R > 0, R, R)"),
    "det(eye(3) + outer([Q, R, Q], [R, Q, Q]))",
    "solve(2 * eye(2) + Q, [R, R])[0]",
    "cholesky(eye(3) * P + Q)[2, 1]",
    "expm([[R, P], [-P, R]])[0, 1]",
    "([[R, R, R], [R, R, R]] @ [R, R, R])[1]",
]
# Each defines a vector v of ROWS values. The number sign is replaced, to keep names apart.
CONSTRUCTS = [
    "v# ~ Normal(R * ones(ROWS), P)",
    "v#[0] ~ Normal(R, 1)\nfor t in range(1, ROWS) { v#[t] ~ Normal(Q * v#[t - 1], P) }",
    "v#[0] = R\nfor t in range(1, ROWS) { v#[t] = tanh(R * v#[t - 1]) + Q * x[t] }",
    "input k#[ROWS] ~ Categorical(ones(4))\na# ~ Normal(R * ones(4), P)\nv# = a#[k#]",
    "for i in range(ROWS) { z#[i] ~ Categorical([Q, Q, Q, Q]) }\nv# = [R, R, R, R][z#]",
    "z#[0] ~ Bernoulli(Q)\nfor t in range(1, ROWS) { z#[t] ~ Bernoulli([Q, Q][z#[t - 1]]) }\nv# = R * z#",
    "z# ~ Binomial(2, Q)\nv# = where(arange(ROWS) > z#, R, R)",
    "def f#(t, y, a, b) = [-a * y[0], y[0] - b * y[1]]\nv# = ode(f#, [P, R], abs(x), P, P)[:, 1]",
    "def f#(t, y, a, on) = (t > on) - a * y\nv# = ode(f#, R, 1 + arange(ROWS), P, 0.5)",
    "input X#[ROWS, 3] ~ Normal(0, 1)\nb# ~ Normal(zeros(3), P)\nv# = X# @ b#",
    "v# ~ MultivariateNormal(zeros(ROWS), P * exp(-Q * (x[:, None] - x) ** 2) + 0.1 * eye(ROWS))",
    "v#[0] = 1\nfor t in range(1, ROWS) { observe o#[t - 1] ~ Normal(R, sqrt(v#[t - 1])); v#[t] = Q + o#[t - 1] ** 2 }",
    "v# = where(x > 0, R * sqrt(x), R)",
]


def random_program(seed):
    """The source of a model whose every line is likely to bear on the density."""
    rng, names, lines = np.random.default_rng(seed), ["root"], ["root ~ Normal(0, 1)"]
    lines.append("input x[ROWS] ~ Normal(0, 1)")

    def share_of(table):
        order = np.random.default_rng(seed // COVERING).permutation(max(len(table), COVERING))
        return [table[k % len(table)] for k in order[seed % COVERING :: COVERING]]

    def filled(template, choices):
        def expression(match):
            real = f"{rng.normal(0, 0.3):.3f} + {rng.uniform(0.3, 1):.3f} * arctan({rng.choice(choices)})"
            return {"R": f"({real})", "P": f"(0.5 + exp({real}))", "Q": f"expit({real})"}[match[0]]

        return re.sub(r"\b[RPQ]\b", expression, template)

    def define(form, template):
        name = f"n{len(lines)}"
        lines.append(f"{name} {form} {filled(template, names)}")
        return name

    for template in share_of(CONTINUOUS):
        names.append(define("~", template))
    for template in share_of(VECTORS):
        names.append(f"sum(sin({define('~', template)}))")
    total = " + ".join(filled(template, names) for template in share_of(FUNCTIONS))
    lines += [
        f"report total = {total}",
        f"observe w ~ Normal(total + {' + '.join(map('arctan({})'.format, names))}, 3)",
    ]
    vectors = ["x"]
    for number, template in enumerate(share_of(CONSTRUCTS)):
        lines.append(filled(template.replace("#", str(number)), names))
        vectors.append(f"v{number}")
    for template in share_of(CONTINUOUS[::-1] + ONLY_OBSERVED):
        name = f"y{len(lines)}"
        distribution = filled(template, [*names[-2:], *(f"{x}[i]" for x in vectors[::-1])])
        lines.append(f"for i in range(ROWS) {{ observe {name}[i] ~ {distribution} }}")
    for template in share_of(VECTORS[::-1] + OBSERVED_VECTORS):
        lines.append(f"observe y{len(lines)} ~ {filled(template, names)}")
    lines += [f"observe y ~ Normal({' + '.join(vectors)}, 1)", filled("forecast ~ Poisson(P)", names)]
    return "\n".join(lines).replace("ROWS", str(ROWS))
