"""Self-ensembling: averaging a prediction over flips and transpositions."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from srzoo.geometry import Array, Axes


def average_over_symmetries(
    predict: Callable[[Any], Array], inputs: Any, axes: Axes, *, transposes: bool = False
) -> Array:
    """Average `predict` over all flips of `inputs`, a pytree of arrays, on `axes`.

    Each flip is undone in the result. With `transposes`, the two `axes` are also swapped, which
    gives FC2N's eight variants.
    """
    flips = [own for n in range(len(axes) + 1) for own in itertools.combinations(axes, n)]
    variants = list(itertools.product(flips, [(0, 0), axes] if transposes else [(0, 0)]))

    def predict_variant(flip: Axes, swap: Axes) -> Array:
        xp = jax.tree.leaves(inputs)[0].__array_namespace__()
        output = predict(jax.tree.map(lambda x: xp.flip(x, flip).swapaxes(*swap), inputs))
        return xp.flip(output.swapaxes(*swap), flip)

    outputs = itertools.starmap(predict_variant, variants)
    return sum(outputs, next(outputs)) / len(variants) if axes else next(outputs)
