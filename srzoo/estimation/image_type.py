"""Inference of an image's type from its header, sidecar, file name and voxel values."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from srzoo.estimation.image_type_detection import (
    classify_values,
    has_bounded_values,
)
from srzoo.geometry import ImageType, Volume
from srzoo.io import Inferred, Scan
from srzoo.io.filenames import get_stem
from srzoo.io.sidecars import load_bids_schema

# A sidecar field, and a pattern for its whole value or one of its items. The first match decides.
_FIELD_PATTERNS = [
    ("Modality", "CT|PT|PET|NM|US|CR|DX|MG|XA|RF", ImageType.NON_MR),
    ("Units", "rad(ians?)?", ImageType.PHASE),
    ("Units", "[mu]?[st]|hz|pp[mb]|%|percent|(?!n/a).+/.+", ImageType.MAP),
    ("ImageType", "P|PHASE([ _]MAP)?", ImageType.PHASE),
    ("ImageType", ".*MAP(HZ)?|E?ADC|FA|(R|REL)?CB[FV]|MTT|TTP|SUB(TRACTION)?", ImageType.MAP),
]
_MAP_WORD = r"[a-z0-9]*map(hz)?|(e|exp)?adc|(col)?fa|(r|rel)?cb[fv]|prob(seg|ability)?|pve(_?\d)?"
# Patterns for a file's stem: the names of dcm2niix and FSL, and those of BIDS in lower case.
_NAME_PATTERNS = {
    r"_part-phase_|_(phasediff|phase[12]|ph)$|^sub-[^_]+(_\w+-[^_]+)*_phase$": ImageType.PHASE,
    rf"(^|[_. ])({_MAP_WORD}|dti_([mar]d|l[123]|mo))$": ImageType.MAP,
    r"(^|[_. ])ct$": ImageType.NON_MR,
}
# These only make a type likely: FreeSurfer's `brainmask` and `fieldmap_mag` are intensities.
_LABEL_WORD = r"([a-z]*mask|[ad]?seg|segmentation|aparc|wmparc|label(map)?s?)\d*"
_LABEL_HINT = re.compile(rf"^{_LABEL_WORD}($|[-_.+ ])|[-_.+ ]{_LABEL_WORD}$", re.IGNORECASE)
_MAP_HINT = re.compile(rf"(^|[-_.+ ])({_MAP_WORD}|phase|pha?)($|[-_.+ ])", re.IGNORECASE)


def _get_named_type(stem: str) -> ImageType | None:
    """Return the type that the file name `stem` declares, if any."""
    for pattern, image_type in _NAME_PATTERNS.items():
        if re.search(pattern, stem, re.IGNORECASE):
            return image_type
    # The schema is slow to load, and each of its maps has a capital letter.
    if (suffix := stem.rpartition("_")[2]) == suffix.lower():
        return None
    rules = load_bids_schema()["rules"]["files"]["raw"]["anat"]
    return {
        **dict.fromkeys(rules["parametric"]["suffixes"], ImageType.MAP),
        **dict.fromkeys([*rules["nonparametric"]["suffixes"], "UNIT1"], ImageType.INTENSITY),
    }.get(suffix)


def get_declared_type(scan: Scan) -> Inferred[ImageType] | None:
    """Return the type in the header or the sidecar of `scan`, without reading voxels."""
    if scan.declared_type:
        return Inferred(scan.declared_type, "as its header says")
    for field, pattern, image_type in _FIELD_PATTERNS:
        value = scan.sidecar().fields.get(field)
        for item in map(str, value) if isinstance(value, list) else str(value).split("\\"):
            if re.fullmatch(pattern, item.strip(), re.IGNORECASE):
                return Inferred(image_type, f"as its {field} says {item}")
    return None


def has_non_intensity_name(path: Path) -> bool:
    """Return whether `path` is named as a mask, a phase, a map or a CT image.

    This is for training, which can skip an ambiguous file: a `brainmask` duplicates another scan.
    """
    named_type = _get_named_type(stem := get_stem(path)) or ImageType.INTENSITY
    return named_type is not ImageType.INTENSITY or bool(_LABEL_HINT.search(stem))


def infer_image_type(
    scan: Scan, first_voxels: np.ndarray, read_all: Callable[[], Iterable[np.ndarray]]
) -> Inferred[ImageType]:
    """Return the type of `scan` from its header or sidecar, else its name, else its values.

    `first_voxels` is one of its 3D volumes that is not all zero. `read_all` yields every volume,
    and is called only for a series.
    """
    if declared := get_declared_type(scan):
        return declared
    stem = get_stem(Path(scan.name))
    volumes = filter(np.any, read_all()) if scan.volume_count > 1 else [first_voxels]
    types = {classify_values(voxels, bool(_LABEL_HINT.search(stem))) for voxels in volumes}
    named_type = _get_named_type(stem)
    if ImageType.PHASE in types and len(types) > 1 and named_type is not ImageType.PHASE:
        return Inferred(ImageType.MIXED, "by its values")
    # A mask often has the name or the sidecar of the image on which it was drawn.
    is_mask, fields = types == {ImageType.LABELS}, scan.sidecar().fields
    if named_type and not is_mask:
        return Inferred(named_type, "as its name says")
    if re.search(r"\b(M|MAGNITUDE|UNI)\b", str(fields.get("ImageType"))) and not is_mask:
        return Inferred(ImageType.INTENSITY, "as its ImageType says")
    types -= {ImageType.NON_MR} if fields.get("Modality") == "MR" else set()
    return Inferred(types.pop() if len(types) == 1 else ImageType.INTENSITY, "by its values")


def may_be_bounded_map(scan: Scan, volume: Volume) -> bool:
    """Return whether `scan` is taken for an intensity, though it may as well be a map.

    `volume` is its first that is not all zero, with the inferred type. The result for such a scan
    is clipped to the input's range, which is safe for either reading.
    """
    stem = get_stem(Path(scan.name))
    return (
        volume.image_type is ImageType.INTENSITY
        and not (scan.may_be_photo or _get_named_type(stem))
        and bool(_MAP_HINT.search(stem) or has_bounded_values(volume.voxels))
    )
