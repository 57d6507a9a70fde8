from hypothesis import strategies as st

from pipestages.schedule import PipelineSchedule


@st.composite
def layouts(draw, fewest=1, most=10, devices=5):
    """A schedule, and a mapping of `fewest` to `most` stages that it accepts."""
    schedule = draw(st.sampled_from(list(PipelineSchedule)))
    mapping = draw(st.lists(st.integers(0, devices - 1), min_size=fewest, max_size=most))
    if schedule is PipelineSchedule.ZeroBubbleV:
        turn = draw(st.integers(0, len(mapping)))
        mapping = sorted(mapping[:turn], key=mapping.index) + sorted(mapping[turn:], key=mapping.index, reverse=True)
    return schedule, mapping
