"""Any text evaluates to the right value or raises `BadInput`. `make fuzz` runs these tests for much longer."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddre_cli import BadInput
from ddre_cli.expressions.allowlist import FUNCTIONS
from ddre_cli.expressions.parser import Expression
from ddre_cli.runtime.precision import use_float64
from ddre_cli.targets.model_builder import ModelScope
from ddre_cli.targets.model_data import ModelData

ATOMS = st.sampled_from(["v", "k", "g", "0", "1", "2.5", "999", "1e308", "'a'", "pi", "None"])
TOKENS = st.sampled_from([*"()[].,:*+-'\n", "v", "lambda", "__import__", " if ", " for "]) | st.text(max_size=2)


def evaluate_text(text):
    scope = ModelScope(ModelData({"v": [1.0, 2.5, 4.0], "k": 2, "g": ["a", "b", "a"]}), {})
    with use_float64():
        return Expression(text, "config.key").evaluate(scope)


def build_compound_strategy(operands):
    return st.one_of(
        st.builds("({} {} {})".format, operands, st.sampled_from([*"+-*/%@<&", "//", "**", "==", "and"]), operands),
        st.builds(
            "{}({})".format,
            st.sampled_from([*FUNCTIONS, "Normal", "col", "open"]),
            st.lists(operands, max_size=3).map(", ".join),
        ),
        st.builds("{}[{}]".format, operands, operands | st.sampled_from([":", "1:", "None", "..., 0"])),
        st.builds("[{}, -{}]".format, operands, operands),
    )


@given(st.recursive(ATOMS, build_compound_strategy, max_leaves=6) | st.lists(TOKENS, max_size=30).map("".join))
def test_expression_raises_only_bad_input(text):
    try:
        evaluate_text(text)
    except BadInput as error:
        assert str(error).startswith("config.key")


@given(
    st.recursive(
        st.sampled_from(["v", "k", "1.5", "3"]),
        lambda operands: st.builds("({} {} {})".format, operands, st.sampled_from("+-*"), operands),
    )
)
def test_expression_arithmetic_matches_python(text):
    np.testing.assert_allclose(evaluate_text(text), eval(text, {"v": np.array([1.0, 2.5, 4.0]), "k": 2}))
