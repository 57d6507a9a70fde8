import pytest

from pipestages.compose import Assignment, chain
from pipestages.errors import UserError

LAYERS = chain([(name, abs) for name in ("stem", "unit1", "unit2", "fc")])


def test_the_ways_to_cut_give_plain_equal_data():
    assert Assignment.split_before(LAYERS, ["unit2"]) == Assignment([["stem", "unit1"], ["unit2", "fc"]], [0, 1])
    assert Assignment.split_before(LAYERS, []) == Assignment.unsplit(LAYERS)
    assert Assignment.one_per_stage(LAYERS, [0, 1, 1, 0]).stages == (("stem",), ("unit1",), ("unit2",), ("fc",))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Assignment.split_before(LAYERS, ["unit_2"]), "Did you mean 'unit2'.*stem, unit1, unit2, fc"),
        (lambda: Assignment.split_before(LAYERS, ["stem"]), "first stage empty"),
        (lambda: Assignment.split_before(LAYERS, ["fc", "unit1"]), "'unit1' does not come after 'fc'"),
        (lambda: Assignment.split_before(LAYERS, ["fc"], [0, 1, 2]), "3 entries, but there are 2 stages"),
        (lambda: Assignment([["stem"]], [-1]), "whole numbers"),
        (lambda: Assignment([["stem"], []]), "Stage 1 has no layers"),
        (lambda: Assignment([["stem"], ["stem"]]), "'stem' occurs 2 times"),
        (lambda: Assignment([["stem"], ["fc"]]).group(LAYERS), "unit1, unit2"),
        (lambda: Assignment([["stem", "unit2"], ["unit1", "fc"]]).group(LAYERS), "'unit2' before 'unit1'"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()
