import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srzoo.operators.acquisitions import IN_PLANE, Scanner
from srzoo.operators.base import LinearOperator, ScaleOperator
from srzoo.operators.kspace_filter import KSpaceFilter
from srzoo.operators.slice_profile import PROFILE_WEIGHTS, SliceGeometry

NAMES = ["kspace", "bd", "td", "scanner", *PROFILE_WEIGHTS]


def make_problem(name, seed):
    """Return a random operator, and a random image for it."""
    rng = np.random.default_rng(seed)
    scale, size = int(rng.integers(2, 5)), tuple(rng.integers(1, 9, 2).tolist())
    image = rng.standard_normal((2, size[0] * scale, size[1] * scale, 2), np.float32)
    if name in PROFILE_WEIGHTS:
        axis = int(rng.integers(1, 3))
        return SliceGeometry.sample(image.shape[axis], name, rng).make_operator(axis), image
    if name == "scanner":
        return Scanner(scale, KSpaceFilter.sample(rng)).make_operator(size), image
    return IN_PLANE[name](scale).make_operator(size), image


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**31))
def test_adjoint_preserves_inner_product(name, seed):
    operator, image = make_problem(name, seed)
    predicted = operator.forward(image)
    real, imaginary = np.random.default_rng(seed + 1).standard_normal((2, *predicted.shape))
    is_complex = np.iscomplexobj(predicted)
    measurement = (real + 1j * imaginary if is_complex else real).astype(predicted.dtype)
    actual, expected = (
        np.vdot(operator.adjoint(measurement), image),
        np.vdot(measurement, predicted),
    )
    assert abs(actual - expected) < 1e-5 * np.linalg.norm(image) * np.linalg.norm(measurement)


def test_adjoint_tests_cover_every_operator_class():
    def list_classes(operator):
        parts = [part for part in vars(operator).values() if isinstance(part, LinearOperator)]
        return {type(operator)}.union(*map(list_classes, parts))

    covered = set().union(*(list_classes(make_problem(name, 0)[0]) for name in NAMES))
    subclasses = {*LinearOperator.__subclasses__(), *ScaleOperator.__subclasses__()}
    assert covered == subclasses - {ScaleOperator}


@pytest.mark.parametrize("name", NAMES[:5])
def test_operator_as_jit_argument_matches_numpy(name):
    def apply_all(operator, image):
        measurement = operator.forward(image)
        return measurement, operator.adjoint(measurement), operator.pseudo_inverse(measurement)

    problem = make_problem(name, 3)
    for actual, expected in zip(jax.jit(apply_all)(*problem), apply_all(*problem), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
