"""Each wrong program in `wrong/` stands beside the whole message that it must produce."""

import random
import re
from importlib.resources import files
from pathlib import Path

import pytest

from sccnf.compiler.analysis.describe import as_text
from sccnf.compiler.driver import Compilation, read_source
from sccnf.compiler.errors import CompileError, Source
from sccnf.compiler.frontend.parser import build_parser
from sccnf.compiler.frontend.program import ShapeSignature

WRONG = sorted((Path(__file__).parent / "wrong").glob("*.ppl"))
EXAMPLES = [path.read_text(encoding="utf-8") for path in sorted(Path(str(files("sccnf.models"))).glob("*.ppl"))]
EXAMPLES += [path.read_text() for path in sorted((Path(__file__).parents[2] / "benchmarks/models").glob("[ps]*/*.ppl"))]


def compiled(text, name="model.ppl"):
    return Compilation(Source(name, text)).at(ShapeSignature())


@pytest.mark.parametrize("path", WRONG, ids=lambda path: path.stem)
def test_wrong_program_gets_its_message(path):
    with pytest.raises(CompileError) as caught:
        compiled(path.read_text(encoding="utf-8"), path.name)
    assert f"{caught.value}\n" == path.with_suffix(".txt").read_text(encoding="utf-8")


def test_the_grammar_has_no_conflicts():
    assert build_parser(strict=True).parse("x = 1 - 2 - 3").data == "start"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * 1_000_001, "longer than"),
        ("x = " + "[" * 5000 + "1" + "]" * 5000, "nested"),
        ("x = " + "-" * 5000 + "1", "nested"),
        ("".join(f"for i{k} in range(1) {{" for k in range(300)) + "}" * 300, "nested"),
        ("x = zeros(1e12)", "elements"),
        ("x = outer(ones(1e5), ones(1e5))", "elements"),
        ("for i in range(1e15) { x[i] = 1 }", "elements"),
        ("x[1e14] = 1", "elements"),
        ("x ~ Normal(zeros(1e6), 1)", "latents"),
        ("x ~ Normal(zeros(5000), 1)\nobserve y ~ Normal(sum(x), 1)", "edges"),
        (
            "def f0(x) = x\n" + "".join(f"def f{k + 1}(x) = f{k}(x) + f{k}(x)\n" for k in range(30)) + "y = f30(1)",
            "operations",
        ),
        ("x ~ Normal(zeros(19000), 1)\nobserve y ~ Normal(cumsum(x), 1)", "dependencies"),
    ],
    ids=range(12),
)
def test_a_program_past_a_limit_is_refused(text, words):
    with pytest.raises(CompileError, match=words):
        compiled(text)


def test_a_long_sum_compiles():
    assert compiled("z ~ Normal(0, 1)\nobserve y ~ Normal(" + " + ".join(["z"] * 3000) + ", 1)").edges == 1


def test_a_file_saved_on_windows_compiles_alike(tmp_path):
    path = tmp_path / "model.ppl"
    path.write_bytes(b"\xef\xbb\xbf" + EXAMPLES[2].replace("\n", "\r\n").encode())
    assert as_text(Compilation(read_source(path)).at(ShapeSignature())) == as_text(compiled(EXAMPLES[2], str(path)))


def mutated(rng):
    tokens = re.findall(r"\w+|\*\*|\s+|.", re.sub(r"#.*", "", rng.choice(EXAMPLES)))
    words = [k for k, token in enumerate(tokens) if token.strip()]
    spare = "0 1 -1 2.5 1e999 [] [1,2] zeros(0) ones([2,2]) None : , i N"
    spare += " sum reshape Mixture Truncated ode observe input const @ if"
    for place in rng.sample(words, rng.randint(1, 2)):
        is_word = tokens[place][0].isalnum()
        alike = [tokens[k] for k in words if tokens[k][:1].isalnum() == is_word]
        tokens[place] = rng.choice([rng.choice(alike), rng.choice(alike), rng.choice(spare.split()), ""])
    return "".join(tokens)


@pytest.mark.parametrize("seed", range(4))
def test_any_text_gives_a_program_or_a_located_error(seed):
    rng, outcomes = random.Random(seed), set()
    for count in range(1000):
        text = mutated(rng) if count % 10 else "".join(rng.choices("xy01 ~=[](){}:,\n#é\0'*-", k=rng.randint(0, 30)))
        try:
            outcomes.add(as_text(compiled(text))[:5])
        except CompileError as error:
            assert re.match(r"model.ppl:\d+:\d+: error: .*\n.*\n.*\^\nhint: .", str(error)), text
            outcomes.add("error")
    assert outcomes == {"model", "error"}
