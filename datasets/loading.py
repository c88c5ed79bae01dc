"""Opening the dataset that a `--data` value names."""

import gzip
from pathlib import Path

import numpy as np

from srzoo.datasets.case import Case, CaseData, Dataset
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.options import DataOptions, DegradationOptions
from srzoo.errors import SrzooError, require_choice
from srzoo.geometry import Volume
from srzoo.progress import Progress, no_progress

DATASET_NAMES = ("synthetic", "sample", "ixi/pd", "ixi/t1", "ixi/t2", "div2k")


def _resolve_path(data: str) -> Path:
    path = Path(data).expanduser()
    if not data or not path.exists():
        if len(path.parts) > 1 and path.parts[0].lower() != "ixi":
            raise SrzooError(f"--data {data}: no such file or directory.")
        require_choice("--data", data, [*DATASET_NAMES, "a directory or file"])
    return path


def is_photo_dataset(data: str, options: DegradationOptions) -> bool:
    """Return whether `data`, a name or a path, is photos. `options.protocol` decides for a path."""
    requests_photos = options.protocol and options.protocol != "scan"
    if data in DATASET_NAMES:
        if requests_photos not in (None, data == "div2k"):
            raise SrzooError(f"--protocol {options.protocol} does not apply to {data}.")
        return data == "div2k"
    from srzoo.datasets.directory import contains_photos

    return contains_photos(_resolve_path(data)) if requests_photos is None else requests_photos


def read_sample() -> CaseData:
    """Read the real MR slice that matplotlib ships, as a volume of shape (256, 256, 1)."""
    from matplotlib import cbook

    path = Path(cbook.get_sample_data("s1045.ima.gz", asfileobj=False))
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), ">u2")
    return CaseData(Volume.from_array(pixels.reshape(256, 256, 1).astype(np.float32)))


def open_dataset(
    data: str, options: DataOptions, config: DegradationConfig, progress: Progress = no_progress
) -> Dataset:
    """List the cases of `data`, one of `DATASET_NAMES` or a path, as `options` and `config` ask.

    IXI and DIV2K are downloaded and prepared on first use, which is reported to `progress`.
    """
    # Each dataset's module is imported on use: TFDS is slow to import, and may be absent.
    if data not in DATASET_NAMES:
        from srzoo.datasets.directory import open_directory

        return open_directory(
            _resolve_path(data), config, options.subject_pattern, options.axis, options.low
        )
    if options.low:
        raise SrzooError(f"--low requires a directory of ground truths as --data, not {data}.")
    if data == "synthetic":
        from srzoo.datasets.synthetic import make_synthetic_cases

        return Dataset(data, make_synthetic_cases(config))
    if data == "sample":
        return Dataset(data, [Case(data, data, read_sample, "test")])
    if data == "div2k":
        from srzoo.datasets.div2k import load_div2k_cases

        return Dataset(data, load_div2k_cases(config.preprocessing, options.data_dir, progress))
    from srzoo.datasets.ixi import open_ixi

    return open_ixi(
        data.removeprefix("ixi/"),
        config.acquisition,
        options.ixi_source,
        options.data_dir,
        progress,
    )
