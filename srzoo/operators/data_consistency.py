"""Data consistency: correcting an estimate so that it reproduces the scan, noise included."""

from srzoo.geometry import Array
from srzoo.operators.base import LinearOperator


def enforce_data_consistency(
    operator: LinearOperator, image: Array, measurement: Array, is_magnitude: Array = False
) -> Array:
    """Return `image` plus the pseudo-inverse of its residual against the real `measurement`.

    Args:
        operator: The forward model, from the shape of `image` to that of `measurement`.
        image: The estimate on the fine grid.
        measurement: The scan, in the units of `image`.
        is_magnitude: 1 if the scan is the magnitude of the operator's result, and 0 if it is the
            real part. It may lie in between, be an array that broadcasts, or be traced.
    """
    if is_magnitude is False:
        return image + operator.pseudo_inverse(measurement - operator.forward(image).real)
    xp = image.__array_namespace__()
    image = image - is_magnitude * xp.minimum(image, 0)
    predicted = operator.forward(image)

    # A magnitude does not constrain the phase, so that of `predicted` is kept. Where `power` is low
    # relative to `error`, as after denoising, that phase is unreliable and is set to zero.
    power = predicted.real**2 + predicted.imag**2 + 1e-18
    error = measurement - xp.sqrt(power)
    phase_uncertainty = 1 - is_magnitude * (10 * power / (error**2 + 10 * power))
    residual = (1 - phase_uncertainty) * error * predicted / xp.sqrt(power)
    residual += phase_uncertainty * (measurement - predicted.real)
    return image + operator.pseudo_inverse(residual)


def estimate_magnitude_weight(minimum: Array) -> Array:
    """Return `is_magnitude` for a scan's `minimum`, relative to its bright tissue."""
    return (1 + minimum / 0.01).clip(0, 1)
