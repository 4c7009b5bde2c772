"""Hints for syntax errors, and for what Stan, BUGS, R and NumPy users type out of habit."""

import re

from lark import UnexpectedInput, UnexpectedToken

from sccnf.compiler.errors import CompileError, Source, Span

_LOOP = "write `for i in range(N) { ... }`: indices run from 0 to N - 1"

# Tried in order against the line that failed to parse, without its comment.
_LINE_HINTS = (
    (r"^\s*```", "delete the Markdown fences around the model"),
    (r"^\{\\rtf", "this file is rich text: save it as plain text"),
    (r"^\s*(//|/\*)|[;)]\s*(//|/\*)", "comments start with `#`"),
    (r"^[^=~]*<-", "use `=` for a derived value"),
    (r"^\s*for\b(?!\s+\w+\s+in\s+range\(.*\)\s*\{)", _LOOP),
    (
        r"^\s*(data|parameters|model|functions|transformed\s+\w+|generated\s+quantities)\s*(\{|$)",
        "a model has no blocks: write `x ~ ...` for a parameter, `observe y ~ ...` for data, "
        "`input x` for a covariate and `report x = ...` for a generated quantity",
    ),
    (
        r"^\s*(real|int|vector|row_vector|matrix|array|simplex)\b",
        "variables need no declaration: their shapes and bounds follow from their distributions",
    ),
    (r"\btarget\s*\+=", "there is no `target`: write each term as `observe y ~ Distribution(...)`"),
    (r"\)\s*[TI]\s*[\[(]", "write `Truncated(Normal(0, 1), low=0)`, or `Censored(...)` for censored data"),
    (r"[-+*/]=", "a name is set once: build an array with `x[t] = x[t - 1] + ...`, or use `sum`"),
    (r"\^", "write `**` for a power"),
    (r"%\*%", "write `@` for a matrix product"),
    (r"\.[*/]", "`*` and `/` already work element by element"),
    (r"\b(np|numpy|torch|dist|math|jnp|pm|pyro)\.", "functions and distributions take no prefix: `exp(x)`"),
    (r"\w\.T\b", "write `transpose(x)`"),
    (r"[^\W\d]\w*\.[^\W\d]", "a name cannot hold a dot: use `_`"),
    (r"^\s*(if|else|while)\b|\?", "choose between values with `a if condition else b`"),
    (r"^\s*def\b.*:\s*$", "write `def f(x) = expression`, or `def f(x) { ... return expression }`"),
    (r"[&|]|!(?!=)", "write `and`, `or` and `not`"),
    (r"[=(]\s*\w+\s*:\s*\w+", "write `arange(N)` for the numbers 0 to N - 1"),
    (r"\b\d+(?![eE][-+]?\d)[^\W\d_]|\b\d+\(", "write `*` between a number and what it multiplies"),
    (r"\[\s*,|,\s*\]", "write `:` for a whole axis, as in `x[:, 0]`"),
    ("—", "this is a typographic dash: type a plain `-`"),
    ("[≤≥≠]", "write `<=`, `>=` and `!=`"),
    (r"^\s*observe\s+[\w\[\], ]+$", "give its distribution: `observe y ~ Normal(mu, sigma)`"),
)

_TOKEN_WORDS = (
    ("NUMBER", "a value"),
    ("TILDE", "`~`"),
    ("EQUAL", "`=`"),
    ("IN", "`in`"),
    ("ELSE", "`else`"),
    ("COMMA", "`,`"),
    ("RPAR", "`)`"),
    ("RSQB", "`]`"),
    ("LBRACE", "`{`"),
    ("TIMES", "an operator"),
    ("_BREAK", "a new line"),
    ("NAME", "a name"),
    ("LPAR", "`(`"),
)

_PRECISION = "its second argument is a precision, so write `{}(mean, 1 / sqrt(precision))`"

# Names from other languages whose meaning or parameters differ from ours.
FOREIGN_NAMES = {
    "dnorm": "BUGS's `dnorm` is not R's: " + _PRECISION.format("Normal"),
    "dlnorm": "in BUGS " + _PRECISION.format("LogNormal"),
    "dt": "BUGS's `dt(mean, precision, df)` is `StudentT(df, mean, 1 / sqrt(precision))`",
    "dbin": "BUGS's `dbin(p, n)` is `Binomial(n, p)`",
    "dbern": "write `Bernoulli(probs)`",
    "dpois": "write `Poisson(rate)`",
    "dexp": "write `Exponential(rate)`",
    "dunif": "write `Uniform(low, high)`",
    "dgamma": "write `Gamma(concentration, rate)`",
    "dbeta": "write `Beta(a, b)`",
    "dcat": "write `Categorical(probs)`, whose values start at 0",
    "ddirch": "write `Dirichlet(concentration)`",
    "dmnorm": "write `MultivariateNormal(loc, precision_matrix=...)`",
    "multi_normal": "write `MultivariateNormal(loc, covariance_matrix)`",
    "multi_normal_cholesky": "write `MultivariateNormal(loc, scale_tril=...)`",
    "bernoulli_logit": "write `Bernoulli(logits=...)`",
    "binomial_logit": "write `Binomial(total_count, logits=...)`",
    "poisson_log": "write `Poisson(exp(...))`",
    "neg_binomial_2": "for mean mu and dispersion phi, write `GammaPoisson(phi, phi / mu)`",
    "double_exponential": "write `Laplace(loc, scale)`",
    "weibull": "Stan's `weibull(shape, scale)` is `Weibull(scale, shape)`",
    "std_normal": "write `Normal(0, 1)`",
    "Gaussian": "write `Normal(loc, scale)`, where scale is the standard deviation",
    "N": "write `Normal(loc, scale)`, where scale is the standard deviation",
    "inv_logit": "write `sigmoid(x)`",
    "ilogit": "write `sigmoid(x)`",
    "Phi": "write `ndtr(x)`",
    "pnorm": "write `ndtr(x)`",
    "ln": "write `log(x)`",
    "c": "write an array as `[1, 2, 3]`",
    "rep_vector": "write `full(n, value)` or `value * ones(n)`",
    "range": "`range` belongs in a `for` statement; for an array, write `arange(n)`",
}


def syntax_error(error: UnexpectedInput, source: Source) -> CompileError:
    """The parser's error in the user's terms: what was found, and what to write instead."""
    text = source.text
    start = error.pos_in_stream or 0
    hint = "remove it, or start a comment with `#`"
    if isinstance(error, UnexpectedToken):
        token, accepted = error.token, error.accepts or error.expected
        if token.type == "$END":
            start = end = len(text.rstrip())
            what = "end of file"
        else:
            end = start + len(token)
            what = "end of line" if token == "\n" else f"`{token}`"
        words = [word for name, word in _TOKEN_WORDS if name in accepted]
        hint = "expected " + ("a statement" if "FOR" in accepted else " or ".join(words[:3]))
        if "NUMBER" in accepted and "FOR" not in accepted:
            hint = "expected a value"
            if token == "\n":
                hint += "; an expression may span lines only inside brackets"
    else:
        end, character = start + 1, text[start]
        what = f"character `{character}`" if character.isprintable() else f"character U+{ord(character):04X}"

    span = Span(source, start, end)
    line = text.split("\n")[span.line - 1].partition("#")[0][:1000]
    habit = next((advice for pattern, advice in _LINE_HINTS if re.search(pattern, line)), None)
    opened = _open_bracket(text, start)
    ran_on = what in ("end of file", "`~`", "`}`") or not line[: span.column - 1].strip()
    if habit is None and opened is not None and ran_on and (text[opened] != "{" or what == "end of file"):
        bracket = Span(source, opened, opened + 1)
        closing = {"(": ")", "[": "]", "{": "}"}[bracket.text]
        if what == "end of file" or bracket.line < span.line:
            advice = f"add `{closing}`" + (", or a `,` between its items" if closing != "}" else "")
            return CompileError(f"this `{bracket.text}` is not closed", bracket, advice)
    return CompileError(f"unexpected {what}", span, habit or hint)


def _open_bracket(text: str, before: int) -> int | None:
    """Where the innermost bracket that is still open at ``before`` stands."""
    opened: list[int] = []
    for found in re.finditer(r"#[^\n]*|[()\[\]{}]", text[:before]):
        if found[0] in ("(", "[", "{"):
            opened.append(found.start())
        elif found[0] in (")", "]", "}") and opened:
            opened.pop()
    return opened[-1] if opened else None
