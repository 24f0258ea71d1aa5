import pytest

from nnkiln.runtime.profile import OUTSIDE, Operator, Profile, Row
from nnkiln.tools.report.groups import kind_of, stretches_of


def profile_of(letters):
    """A row for each letter, which is its operator. A capital is a further kernel of the row before."""
    rows = []
    for at, letter in enumerate(letters):
        operators = rows[-1].operators if letter.isupper() else (Operator(0, at, letter),)
        rows.append(Row(letter, "cpu", operators, f"name {at}", seconds=at + 1.0))
    return Profile((*rows, Row(OUTSIDE, "")), 1, 1, 1, "", 0, ())


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("", []),
        ("abcc", ["abcc"]),
        ("xabacabacabacy", ["x", "3 abac", "y"]),
        ("ababababxcdecdecdec", ["4 ab", "x", "3 cde", "c"]),
        ("aXbabaXXb", ["3 ab"]),
        ("aaaaab" * 4, ["4 aaaaab"]),
    ],
)
def test_layers_that_repeat_are_found_and_every_row_counts_once(letters, expected):
    stretches = stretches_of(profile_of(letters))
    names = ("".join(step.total.operators[0].name for step in each.steps) for each in stretches)
    assert [f"{len(s.layers)} {name}".removeprefix("1 ") for s, name in zip(stretches, names, strict=True)] == expected
    for groups in ([g for each in stretches for g in each.steps], [g for each in stretches for g in each.layers]):
        assert sorted(number for group in groups for number in group.numbers) == list(range(len(letters)))
        assert all(group.total.seconds == sum(group.numbers) + len(group.numbers) for group in groups)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ("PAD CONV_2D ADD", "CONV_2D"),
        ("BATCH_MATMUL ADD SOFTMAX BATCH_MATMUL", "attention"),
        ("MUL MEAN ADD RSQRT", "norm"),
        ("MUL ADD", "MUL"),
    ],
)
def test_a_fused_kernel_goes_by_its_main_work(names, kind):
    assert kind_of(Row("", "cpu", tuple(Operator(0, 0, name) for name in names.split()))) == kind
