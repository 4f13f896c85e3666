"""Seeded property tests: runs, blocks and rows that start anywhere in a vector or a thread's share."""

from hypothesis import given, settings
from hypothesis import strategies as st

from qkernels.testing.cases import DTYPES, VALUES

from . import formulas, test_modelopt, test_trtllm
from .kernel_cases import BlockCase, FakeCase, NibbleCase, RowCase

sizes = st.integers(1, 70)
shapes = st.lists(sizes, min_size=1, max_size=3).map(tuple)
types = st.sampled_from(list(formulas.MAGNITUDES))
common = {"dtype": st.sampled_from(DTYPES), "values": st.sampled_from(VALUES), "offset": st.integers(0, 3)}


@st.composite
def fake_cases(draw):
    shape, kind = draw(shapes), draw(st.just("e4m3") | st.integers(2, 32))
    axes = st.none() | st.integers(-len(shape), len(shape) - 1)
    flags = {"unsigned": st.booleans(), "wide": st.booleans()}
    return draw(st.builds(FakeCase, st.just(kind), st.just(shape), axis=axes, **flags, **common))


@settings(max_examples=40)
@given(fake_cases())
def test_fake_quantization(device, case):
    test_modelopt.test_fake_quantization(case, device)


@settings(max_examples=40)
@given(
    st.builds(
        NibbleCase,
        st.sampled_from(["INT4", "NF4"]),
        st.integers(1, 600),
        sizes.map(lambda n: 2 * n),
        **common,
    )
)
def test_nibbles(device, case):
    test_modelopt.test_nibbles(case, device)


overall = st.sampled_from([None, "tensor", "rows"])


@settings(max_examples=40)
@given(
    st.builds(
        BlockCase,
        types,
        st.just("E8M0") | types,
        st.sampled_from([8, 16, 32]),
        shapes,
        overall=overall,
        **common,
    )
)
def test_blocks(device, case):
    test_modelopt.test_blocks(case, device)


@settings(max_examples=40)
@given(st.builds(RowCase, st.just("per_token"), shapes, clamp=st.booleans(), **common))
def test_rows(device, case):
    test_trtllm.test_rows(case, device)
