import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.envs.calculator import calculator


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("(3 + 4) * 2", "14"),
        ("0.1 + 0.2", "0.3"),
        ("2^70", str(2**70)),
        ("1/3*3", "1"),
        ("-7 % 3", "2"),
        ("007 + 1.05", "8.05"),
        ("sqrt(16) \u00d7 2", "8"),
    ],
)
def test_values(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "9^9^9",
        "1/0",
        "1e999",
        "(-1)^0.5",
        "True + 1",
        "x",
        "open('f', 'w')",
        "().__class__",
        "(" * 400,
        "1+" * 400 + "1",
    ],
)
def test_anything_else_is_refused_at_once(expression):
    with pytest.raises((ValueError, ArithmeticError)):
        calculator(expression)


@given(
    st.recursive(
        st.integers(-99, 99).map(lambda n: (f"({n})", n)),
        lambda inner: st.tuples(inner, st.sampled_from("+-*"), inner).map(
            lambda p: (
                f"({p[0][0]}{p[1]}{p[2][0]})",
                {"+": p[0][1] + p[2][1], "-": p[0][1] - p[2][1], "*": p[0][1] * p[2][1]}[p[1]],
            )
        ),
        max_leaves=12,
    )
)
def test_integer_arithmetic_is_exact(case):
    assert calculator(case[0]) == str(case[1])
