"""Image file formats: NIfTI, DICOM, BIDS sidecars, NRRD, MetaImage and raster images."""

from srzoo.io.scan import MAX_VOXEL_COUNT, ColourError, Inferred, Scan, Sidecar

__all__ = ["MAX_VOXEL_COUNT", "ColourError", "Inferred", "Scan", "Sidecar"]
