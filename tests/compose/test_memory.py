import pytest

from pipestages.compose import stage_options
from pipestages.errors import UserError


def proportions(options):
    key = "availableMemoryProportion"
    return [(stage.convolution_options.get(key), stage.matmul_options.get(key)) for stage in options]


@pytest.mark.parametrize(
    "values, devices, per, expected",
    [
        (0.2, [0, 1], None, ["0.2", "0.2"]),
        (["0.20"], [0, 1], "operation", ["0.2", "0.2"]),
        ([0.1, "0.2"], [0, 1], None, ["0.1", "0.2"]),
        ("0.1, 0.2", [0, 1], None, ["0.1", "0.2"]),
        ([0.1, 0.2, 0.3], [0, 1, 0], None, ["0.1", "0.2", "0.3"]),
        ([0.1, 0.2], [0, 1, 0], None, ["0.1", "0.2", "0.1"]),
        ([0.1, 0.2, 0.3], [0, 1, 0], "device", ["0.1", "0.2", "0.1"]),
        ([0.1, 0.2], [1, 0], "device", ["0.2", "0.1"]),
        ([0.1, 0.2], [1, 0], "stage", ["0.1", "0.2"]),
    ],
)
def test_each_stage_gets_its_own_value(values, devices, per, expected):
    assert proportions(stage_options(values, devices, per)) == list(zip(expected, expected))


def test_two_per_stage_are_convolution_then_matmul():
    assert proportions(stage_options([0.1, 0.2, 0.3, 0.4], [0, 1])) == [("0.1", "0.2"), ("0.3", "0.4")]


@pytest.mark.parametrize("nothing", [None, [], ""])
def test_no_proportion(nothing):
    assert stage_options(nothing, [0, 1]) is None
    assert stage_options(nothing, [0], partials_type="float")[0].matmul_options == {"partialsType": "float"}


def test_berts_form():
    (stage,) = stage_options(0.3, [0], partials_type="half", matmul_only=True)
    assert stage.convolution_options == {"partialsType": "half"}
    assert stage.matmul_options == {"availableMemoryProportion": "0.3", "partialsType": "half"}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([0.1, 0.2], [1, 0]), "per stage or per device"),
        (([0.1] * 3, [0, 1], "operation"), "has 3 values, but needs 1 or 4"),
        (([0.1] * 5, [0, 1, 0]), r"has 5 values, but needs 1 or 3 .* or 2 .* or 6"),
        ((30, [0]), "holds 30"),
        ((["lots"], [0]), "holds 'lots'"),
        ((0.1, [0], "stages"), "Did you mean 'stage'"),
        ((0.1, [0], None, "double"), "half and float"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        stage_options(*arguments)
