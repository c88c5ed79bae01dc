"""IXI's published archives, and the crops that the CSN paper takes from their volumes."""

import gzip
import hashlib
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

from srzoo.errors import SrzooError
from srzoo.io.filenames import list_visible_files

URL = "https://biomedic.doc.ic.ac.uk/brain-development/downloads/IXI/IXI-{contrast}.tar"
MD5 = {
    "pd": "88ecd9d1fa33cb4a2278183b42ffd749",
    "t1": "34901a0593b41dd19c1a1f746eac2d58",
    "t2": "e3140d78730ecdd32ba92da48c0a9aaa",
}
SHAPE = (240, 240, 96)

INCOMPLETE_SUBJECTS = {14, 116, 182, 309, 500, 580}
"""Subjects that lack a contrast, or have only 28 slices of it. The rest are the paper's 576."""


class Member(NamedTuple):
    """A file in an archive or a directory, with its size in bytes."""

    name: str
    size: int
    read: Callable[[], bytes]


@contextmanager
def open_members(source: Path, contrast: str) -> Iterator[dict[str, Member]]:
    """Yield each subject's `contrast` file in the archive or directory `source`, unextracted."""
    if not source.exists():
        raise SrzooError(f"--ixi-source {source} does not exist.")
    if source.is_dir():
        paths = filter(Path.is_file, list_visible_files(source))
        yield _index_members(
            (Member(p.name, p.stat().st_size, p.read_bytes) for p in paths), contrast
        )
        return
    try:
        with tarfile.open(source) as archive:
            files = (
                Member(
                    PurePosixPath(info.name).name,
                    info.size,
                    lambda info=info: archive.extractfile(info).read(),  # type: ignore[misc,union-attr]
                )
                for info in archive
                if info.isfile()
            )
            yield _index_members(files, contrast)
    except (tarfile.TarError, EOFError) as error:
        raise SrzooError(f"{source} is not a complete tar archive. Download it again.") from error


def _index_members(files: Iterable[Member], contrast: str) -> dict[str, Member]:
    pattern = re.compile(rf"IXI(\d{{3}})-\w+-\d+-{contrast}\.nii(\.gz)?", re.IGNORECASE)
    members: dict[str, Member] = {}
    for file in sorted(files, key=lambda file: file.name):
        if (match := pattern.fullmatch(file.name)) and int(match[1]) not in INCOMPLETE_SUBJECTS:
            members.setdefault(f"IXI{match[1]}", file)
    if len(members) < 3:
        raise SrzooError(
            f"--ixi-source contains {len(members)} files named like IXI002-Guys-0828-"
            f"{contrast.upper()}.nii.gz, and a split needs 3. Give the archive of that contrast."
        )
    return members


def hash_listing(members: dict[str, Member]) -> str:
    """Hash the names and sizes of `members`, to identify a source without its path or content."""
    listing = sorted((member.name, member.size) for member in members.values())
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def read_central_crop(name: str, content: bytes) -> dict[str, Any] | None:
    """Crop the NIfTI file `name`, whose bytes are `content`, to `SHAPE` in file orientation.

    Return the stored features `high` (unscaled int16), `slope`, `intercept` and `affine`, or None
    if the volume is smaller than `SHAPE`.
    """
    try:
        image: Any = nib.Nifti1Image.from_bytes(
            gzip.decompress(content) if name.lower().endswith(".gz") else content
        )
        voxels = np.atleast_3d(image.dataobj.get_unscaled())
    except (
        OSError,
        EOFError,
        zlib.error,
        nib.spatialimages.HeaderDataError,
        nib.wrapstruct.WrapStructError,
    ) as error:
        raise SrzooError(f"{name} is damaged: {error}. Download IXI again.") from error
    corner = (np.array(voxels.shape[:3]) - SHAPE) // 2
    if corner.min() < 0:
        return None
    crop = voxels[*map(slice, corner, corner + SHAPE, strict=True)].reshape(*SHAPE, -1, order="F")[
        ..., 0
    ]
    if not np.array_equal(crop, integers := np.nan_to_num(crop).astype(np.int16)):
        raise SrzooError(f"{name} is not int16 as IXI's files are. Give its directory as --data.")
    return {
        "high": integers,
        "slope": float(image.dataobj.slope),
        "intercept": float(image.dataobj.inter),
        "affine": image.affine @ nib.affines.from_matvec(np.eye(3), corner),
    }
