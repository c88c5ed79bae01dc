"""The base class of all architectures, and what each must declare."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import PLANE_AXES, Array, upsample_bicubic
from srzoo.models.features import FEATURE_COUNT, REFERENCE_FEATURE_COUNT, extract_initial_estimate
from srzoo.operators import Degradation

BATCH_AXIS = "batch"
"""The mesh axis of the devices that share a training batch."""

STATE_KEY = "~state"
"""The key under which stored parameters hold other collections, such as batch statistics."""

STAGES_COLLECTION = "stages"
"""The Flax collection where `refine` may sow intermediate predictions for training to supervise."""


def to_variables(params: dict[str, Any]) -> dict[str, Any]:
    """Convert stored `params` to the variables that `apply` takes."""
    learned = {name: value for name, value in params.items() if name != STATE_KEY}
    return {"params": learned, **params.get(STATE_KEY, {})}


def to_params(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `variables` to stored parameters, without the sown collections."""
    excluded = ("params", STAGES_COLLECTION, "intermediates")
    state = {name: value for name, value in variables.items() if name not in excluded}
    return {**variables.get("params", {}), **({STATE_KEY: state} if state else {})}


class NetworkSpec(NamedTuple):
    """What the runtime needs to know of a network. Sizes are in low-resolution pixels."""

    input_channels: int
    output_channels: int
    halo: int | None
    size_multiple: int
    min_size: int


class Network(nn.Module):
    """A local network, `refine`, with at most one whole-slice step before and after it.

    Only `refine` has parameters, and only it sees patches or tiles, since a Fourier step spans the
    whole slice. The whole-slice steps take NumPy as well as JAX arrays, so that they need no
    compilation for each size. Images are (batch, height, width, channels), with bright tissue at
    about 1.

    For a through-plane network, the slice operator takes those two steps instead. `low` is then
    `features.build_input_features` of a plane, and `base` is that plane's initial estimate.
    """

    scale: int = 2
    channels: int = 1
    degradation: Degradation = "kspace"
    """The degradation that it inverts."""
    dtype: Any = jnp.float32
    """The type that `refine` computes in. Parameters, the outer skip and the result are float32."""
    reference_slots: int = 0
    """How many reference scans a through-plane network takes. --references sets it to 2."""
    needs_empty_slots: ClassVar[bool] = True
    """Whether a scan without any reference still gets their input channels, as zeros."""
    is_scale_equivariant: ClassVar[bool] = False
    """Whether scaling its input scales its output. Only then is a scan's offset removed, since any
    other network depends on the absolute levels that it was trained with."""

    def __call__(self, low: Array) -> Array:
        """Return the high-resolution batch for `low`, (batch, height, width, input channels)."""
        low, channel_count = jnp.asarray(low, jnp.float32), self.spec.input_channels
        if low.ndim != 4 or low.shape[-1] != channel_count:
            raise SrzooError(
                f"This model takes (batch, height, width, {channel_count}), not {low.shape}."
            )
        high_res = self.refine(*self.pad_to_valid_size(low, self.get_initial_estimate(low)))
        height, width = (length * self.scale for length in low.shape[1:3])
        return self.apply_restore(high_res[:, :height, :width], low)

    @nn.nowrap
    def interpolate(self, low: Array) -> Array | None:
        """Return the full-size initial estimate of the batch `low`, if `refine` takes a `base`."""
        return None

    def refine(self, low: Array, base: Array) -> Array:
        """Return the high-resolution batch for `low`. `base` is `interpolate` of those pixels."""
        raise NotImplementedError

    @nn.nowrap
    def restore(self, high: Array, low: Array) -> Array:
        """Return the prediction `high` after a whole-slice correction against the input `low`."""
        return high

    # The size requirements of `refine`, in low-resolution pixels. The contract test checks them.

    @property
    def halo(self) -> int | None:
        """The radius of the receptive field. None if it spans the whole slice."""
        return None

    @property
    def size_multiple(self) -> int:
        """The factor that both sizes must have, as with strides. Slices are padded to it."""
        return 1

    @property
    def least_size(self) -> int:
        """The minimum height and width. Smaller slices are padded to it."""
        return 1

    @property
    def predicts_error(self) -> bool:
        """Whether `refine` adds a last channel with the expected absolute error."""
        return False

    # The rest is derived, and is not for overriding.

    @property
    def spec(self) -> NetworkSpec:
        feature_count = FEATURE_COUNT + self.reference_slots * REFERENCE_FEATURE_COUNT
        inputs = feature_count * self.scale**2 if self.is_through_plane else self.channels
        outputs = self.channels + self.predicts_error
        return NetworkSpec(inputs, outputs, self.halo, self.size_multiple, self.least_size)

    @property
    def is_through_plane(self) -> bool:
        return self.degradation == "slices"

    @property
    def is_convolutional(self) -> bool:
        """Whether the class itself declares it, since a subclass of CSN may add any layer."""
        bases = type(self).__bases__
        return not {Convolutional, PreUpsampling}.isdisjoint(bases) and bool(self.halo)

    @nn.nowrap
    def get_valid_size(self, size: int) -> int:
        """Return the smallest height or width from `size` up that `refine` accepts."""
        return -(-max(size, self.least_size) // self.size_multiple) * self.size_multiple

    @nn.nowrap
    def pad_to_valid_size(self, low_res: Array, base: Array | None) -> tuple[Array, Array | None]:
        """Reflect the batches `low_res` and `base` at the bottom and right, up to a valid size."""
        rows, columns = (self.get_valid_size(n) - n for n in low_res.shape[1:3])
        if not rows and not columns:
            return low_res, base
        pad, padding = low_res.__array_namespace__().pad, np.outer([0, rows, columns, 0], [0, 1])
        padded_base = None if base is None else pad(base, padding * self.scale, "reflect")
        return pad(low_res, padding, "reflect"), padded_base

    @nn.nowrap
    def get_initial_estimate(self, low_res: Array) -> Array | None:
        """Return the `base` argument of `refine` for the input batch `low_res`."""
        if self.is_through_plane:
            return extract_initial_estimate(low_res, self.scale)
        return self.interpolate(low_res)

    @nn.nowrap
    def apply_restore(self, high_res: Array, low_res: Array) -> Array:
        """Apply `restore` to `high_res` and `low_res`, unless the network is through-plane."""
        return high_res if self.is_through_plane else self.restore(high_res, low_res)


class Convolutional(Network):
    """A network with a halo, in which only `srzoo.layers` reads a pixel's neighbours.

    So slices of several sizes can share an executable, and several cores can share a slice.
    """


class PreUpsampling(Convolutional):
    """A network that works on the bicubic interpolation, at full size throughout."""

    @nn.nowrap
    def interpolate(self, low: Array) -> Array:
        return upsample_bicubic(low, self.scale, PLANE_AXES)

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in high-resolution pixels."""
        raise NotImplementedError

    @property
    def halo(self) -> int:
        return -(-self.radius // self.scale)
