"""Forward models: how a scan follows from a finer image."""

from srzoo.operators.acquisitions import (
    IN_PLANE,
    Acquisition,
    Degradation,
    KSpace,
    Scanner,
    ThickSlices,
    degrade,
    require_degradation,
)
from srzoo.operators.data_consistency import enforce_data_consistency
from srzoo.operators.intensity import (
    PHOTO_NORMALISATIONS,
    IntensityNormalisation,
    Normalisation,
    add_rician_noise,
    apply_rician_noise,
    fill_missing,
)
from srzoo.operators.kspace import (
    crop_to_sampled_matrix,
    resize_mirrored,
    truncate_kspace,
    zero_fill,
)
from srzoo.operators.kspace_filter import (
    NAMED_FILTERS,
    FilterName,
    KSpaceFilter,
    compute_gains,
)
from srzoo.operators.preprocessing import (
    LUMA,
    MIN_PLANE_SIZE,
    PHOTO,
    PREPROCESSINGS,
    SCAN,
    Preprocessing,
    ProtocolName,
    compute_luma,
    round_to_bytes,
)
from srzoo.operators.slice_profile import (
    PROFILE_WEIGHTS,
    SPACING_RANGE,
    SliceGeometry,
    SliceProfile,
    SliceSelection,
)

__all__ = [
    "IN_PLANE",
    "LUMA",
    "MIN_PLANE_SIZE",
    "NAMED_FILTERS",
    "PHOTO",
    "PHOTO_NORMALISATIONS",
    "PREPROCESSINGS",
    "PROFILE_WEIGHTS",
    "SCAN",
    "SPACING_RANGE",
    "Acquisition",
    "Degradation",
    "FilterName",
    "IntensityNormalisation",
    "KSpace",
    "KSpaceFilter",
    "Normalisation",
    "Preprocessing",
    "ProtocolName",
    "Scanner",
    "SliceGeometry",
    "SliceProfile",
    "SliceSelection",
    "ThickSlices",
    "add_rician_noise",
    "apply_rician_noise",
    "compute_gains",
    "compute_luma",
    "crop_to_sampled_matrix",
    "degrade",
    "enforce_data_consistency",
    "fill_missing",
    "require_degradation",
    "resize_mirrored",
    "round_to_bytes",
    "truncate_kspace",
    "zero_fill",
]
