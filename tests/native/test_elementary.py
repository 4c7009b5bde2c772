"""The native elementary functions against NumPy, SciPy and mpmath."""

import ctypes
import itertools
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
from mpmath import mp
from scipy import special, stats

from sccnf.backends.native import jit
from sccnf.backends.native.elementary import FORMULAS, apply
from sccnf.backends.native.emit import DOUBLES, I64, POINTER, Module, Type
from sccnf.backends.native.targets import ARM64, CUDA, X86_64, host
from sccnf.compiler.frontend.primitives import PRIMITIVES

ELEMENTWISE = {name: primitive for name, primitive in PRIMITIVES.items() if primitive.pattern == "elementwise"}
ARITY = {name: primitive.arity for name, primitive in ELEMENTWISE.items()} | {"trigamma": 1, "uniform": 2}
TINY, HUGE = np.finfo(float).tiny, np.finfo(float).max
SIZES = [0, 5e-324, 1e-310, TINY, 1e-200, 1e-17, 0.1, 0.5, 1 - 2**-53, 1, 1 + 2**-52, 1.5, 2, 2.5, 3, 8, 10, 26.5, 37]
SIZES += [709.7, 710.4, 745, 746, 1023.5, 1024, 1074, 2.0**52 + 1, 2.0**53, 1e22, 1e154, 1e155, 1e300, HUGE, np.inf]
EDGES = np.array([*SIZES, *(-np.array(SIZES)), np.nan])


def write(module, name, kind=DOUBLES):
    """A function of a count and the addresses of the result and of each operand."""
    with module.define(f"map_{name}", [I64] + [POINTER] * (1 + ARITY[name]), None) as function:
        count, result, *operands = function.parameters
        with function.loop(0, count, module.target.lanes if kind.is_wide else 1) as start:
            values = [function.load(kind, operand.at(start, "double")) for operand in operands]
            function.store(apply(name, *values), result.at(start, "double"))
        function.finish()


@cache
def compiled(name, kind):
    module = Module(host())
    write(module, name, kind)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + ARITY[name]))
    return signature(*jit.load(module, [f"map_{name}"]))


def native(name, *operands, kind=DOUBLES):
    count = len(operands[0])
    padded = [np.pad(np.asarray(x, float), (0, host().lanes)) for x in operands]
    result = np.empty_like(padded[0])
    compiled(name, kind)(count, result.ctypes.data, *(x.ctypes.data for x in padded))
    return result[:count]


def spread(count, seed=0):
    """Numbers of every size and both signs, most of them where functions bend."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], (4, count))
    sizes = [10 ** rng.uniform(-323, 308, count), 10 ** rng.uniform(-18, 18, count)]
    sizes += [1 - 10 ** rng.uniform(-16, 0, count), 1 + 10 ** rng.uniform(-16, 0, count)]
    even = [rng.uniform(-limit, limit, count) for limit in (1, 3, 12, 40, 750)]
    return rng.permutation(np.concatenate([*(signs * sizes), *even]))


def arguments(name):
    arity = ARITY[name]
    corners = np.array(list(itertools.product(EDGES[:: 1 + 3 * (arity == 3)], repeat=arity))).T
    return [np.concatenate([corners[k], spread(3000, seed=k)]) for k in range(arity)]


def ulps(found, expected):
    with np.errstate(all="ignore"):
        error = np.abs(found - expected) / np.spacing(np.minimum(np.abs(expected), HUGE / 2))
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(is_same, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))


EXACT = (
    "abs add ceil divide equal floor floor_divide greater greater_equal less less_equal logical_and logical_not "
    "logical_or maximum minimum mod multiply negative not_equal reciprocal relu round sign sqrt square subtract where"
)
#: SciPy's own error in these is larger than ours, so mpmath has the last word below.
ROUGH_IN_SCIPY = "digamma erfc erfcx erfinv gammaln i0 i0e i1 i1e log_ndtr logaddexp logit ndtr ndtri"


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_function_agrees_with_its_definition_everywhere(name):
    operands = arguments(name)
    with np.errstate(all="ignore"):
        expected = ELEMENTWISE[name].reference(*operands).astype(float)
    found = native(name, *operands)
    if name in ROUGH_IN_SCIPY.split():
        is_close = np.isclose(found, expected, rtol=1e-11, atol=TINY, equal_nan=True)
        if name in ("gammaln", "digamma"):  # SciPy's reflections lose digits beside poles, and 1 / x overflows
            is_close |= (operands[0] < 0) & np.isfinite(expected) & np.isfinite(found)
            is_close |= (np.abs(operands[0]) < TINY) & (operands[0] != 0)
            is_close |= np.isclose(found, expected, rtol=0, atol=1e-15)  # nor is it accurate beside zeros
    else:
        is_close = ulps(found, expected) <= (0 if name in EXACT.split() else 4)
    assert is_close.all(), np.stack([*operands, found, expected], 1)[~is_close][:5]
    if name not in ("maximum", "minimum", "relu", "log_ndtr", "erfinv", "i1", "i1e"):  # whose zeros have no agreed sign
        is_zero = (expected == 0) & (found == 0)
        is_flipped = is_zero & (np.signbit(found) != np.signbit(expected))
        assert not is_flipped.any(), np.stack([*operands, found], 1)[is_flipped][:5]


def normal_quantile(p):
    tail = min(p, 1 - p)
    root = mp.findroot(lambda x: mp.log(mp.ncdf(x) / tail), special.ndtri(float(tail)))
    return root if p < 0.5 else -root


TRUTHS = {
    "erfc": (mp.erfc, -6, 27),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), -26, 1e12),
    "erfinv": (mp.erfinv, -1, 1),
    "ndtr": (mp.ncdf, -38, 9),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)), -1e12, 38),
    "ndtri": (normal_quantile, 0, 1),
    "logit": (lambda p: mp.log(p / (1 - p)), 0, 1),
    "gammaln": (mp.loggamma, 0, 1e305),
    "digamma": (mp.digamma, TINY, HUGE),
    "trigamma": (lambda x: mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x), -1e9, 1e100),
    "i0": (lambda x: mp.besseli(0, x), -709, 709),
    "i1": (lambda x: mp.besseli(1, x), -709, 709),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), -1e18, 1e18),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), -1e18, 1e18),
}


def precisely(truth, x):
    with mp.workdps(40):
        return np.array([float(truth(mp.mpf(value))) for value in x])


@pytest.mark.parametrize("name", TRUTHS)
def test_a_special_function_keeps_its_relative_accuracy(name):
    truth, low, high = TRUTHS[name]
    x = np.concatenate([spread(40), [1.4616321449683623, 2 - 1e-15, 2 + 1e-9, 0.5 + 1e-15]])
    x = x[(x > low) & (x < high)]
    errors = ulps(native(name, x), precisely(truth, x))
    assert errors.max() <= 8, x[errors.argmax()]


@pytest.mark.parametrize(("name", "truth"), [("gammaln", lambda x: mp.loggamma(x).real), ("digamma", mp.digamma)])
def test_reflections_are_accurate_beside_poles(name, truth):
    x = -np.abs(spread(40))
    x = x[(x != np.floor(x)) & (x < -TINY)]
    # The absolute part is for the zeros between the poles.
    np.testing.assert_allclose(native(name, x), precisely(truth, x), rtol=2e-15, atol=5e-15)


def test_trigamma_has_poles_at_the_whole_numbers_up_to_zero():
    found = native("trigamma", [0.0, -0.0, -1, -7, -1e300, 1e-200, np.inf, np.nan])
    np.testing.assert_array_equal(found, [np.inf] * 6 + [0, np.nan])


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_beside_multiples_of_a_right_angle_keep_their_digits(name):
    hardest = 6381956970095103 * 2.0**797  # the double that is nearest to such a multiple
    x = np.append(np.round(1.7 ** np.arange(120)) * (np.pi / 2), hardest)
    assert ulps(native(name, x), precisely(getattr(mp, name), x)).max() <= 4


def test_powers_keep_their_digits_up_to_overflow():
    rng = np.random.default_rng(0)
    base = rng.uniform(0.5, 2, 20000)
    exponent = rng.uniform(-700, 700, 20000) / np.log(base)
    assert ulps(native("power", base, exponent), base**exponent).max() <= 2


def test_results_that_are_whole_numbers_are_exact():
    base, exponent = np.array(list(itertools.product(range(-200, 200), range(7)))).T
    np.testing.assert_array_equal(native("power", base, exponent), base**exponent)
    np.testing.assert_array_equal(native("power", base**2, np.full(len(base), 0.5)), np.abs(base))
    k = np.arange(23)
    np.testing.assert_array_equal(native("log10", [float(10 ** int(n)) for n in k]), k)
    np.testing.assert_array_equal(native("log2", 2.0**k), k)
    np.testing.assert_array_equal(native("exp2", k), 2.0**k)
    for name, x, result in [("exp", 0, 1), ("cos", 0, 1), ("erfc", 0, 1), ("ndtr", 0, 0.5), ("i0", 0, 1)]:
        assert native(name, [x]) == result


def test_uniform_numbers_follow_their_recipe_and_their_distribution():
    def mix(z):
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> 31)

    key, counter = np.repeat(np.arange(100.0), 200), np.tile(np.arange(200.0), 100)
    hashed = mix(mix(key.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)) ^ counter.view(np.uint64))
    found = native("uniform", key, counter)
    np.testing.assert_array_equal(found, ((hashed >> 12) + 0.5) * 2.0**-52)
    assert stats.kstest(found, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    "name", ["digamma", "erf", "erfcx", "gammaln", "i0e", "logit", "mod", "ndtri", "power", "sin", "sinh", "trigamma"]
)
def test_a_lane_gives_what_it_would_give_alone(name):
    operands = arguments(name)
    np.testing.assert_array_equal(native(name, *operands), native(name, *operands, kind=Type("double")))


@pytest.mark.parametrize("target", [X86_64, ARM64, CUDA], ids=lambda target: target.triple)
def test_every_function_compiles_for_every_processor_without_a_library(target):
    module = Module(replace(target, lanes=min(target.lanes, 4)))  # fewer lanes compile sooner
    for name in FORMULAS:
        write(module, name)
    code = jit.machine_code(module)
    if target.is_gpu:
        assert b"map_gammaln" in code and b".extern" not in code
        return
    sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
    layout = [("name", "<u4"), ("kind", "<u2"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
    symbols = np.frombuffer(sections[b".symtab"], layout)[1:]
    assert len(symbols) > len(FORMULAS) and (symbols["section"] != 0).all()  # section 0 means undefined
