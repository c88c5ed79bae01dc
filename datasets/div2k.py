"""DIV2K, with a custom TFDS builder: the one in TFDS needs TensorFlow to unzip the archives."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from srzoo.datasets.case import Case, CaseData, Split
from srzoo.datasets.tfds_builder import Builder, Example, Shards, download_archive
from srzoo.geometry import Volume
from srzoo.operators import Preprocessing
from srzoo.progress import Progress, no_progress

URL = "https://data.vision.ee.ethz.ch/cvl/DIV2K/DIV2K_{part}_HR.zip"
SHA256 = {
    "train": "9d0b9c463f6e35b6c62cc6a930ee2224f670b34c1df841a57670f9acf0f6c335",
    "valid": "20dd31fd84d777bc1cf5d6b7654a3f569c0aec74458ae094122ad1d0489900fc",
}


def _get_split(image_id: str) -> Split:
    """Return the split of `image_id`. Validation images replace the non-public test set."""
    return "train" if int(image_id) <= 800 else "validation" if int(image_id) <= 810 else "test"


class Div2kPhotos(Builder):
    """The 900 public ground truths of DIV2K, by Agustsson and Timofte, for academic use."""

    name = "div2k_photos"
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Each picture's number, and its PNG file as it is published.",
            features=tfds.features.FeaturesDict(
                {"subject": tfds.features.Text(), "png": tfds.features.Text()}
            ),
            homepage="https://data.vision.ee.ethz.ch/cvl/DIV2K/",
            metadata=tfds.core.MetadataDict(),
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> Shards:
        members: dict[str, tuple[Path, str]] = {}
        for part, checksum in SHA256.items():
            path = download_archive(
                URL.format(part=part),
                f"sha256:{checksum}",
                Path(dl_manager.download_dir),
                "give its unpacked directory as --data",
                self._progress,
            )
            with zipfile.ZipFile(path) as archive:
                members |= {
                    PurePosixPath(name).stem: (path, name)
                    for name in archive.namelist()
                    if name.endswith(".png")
                }

        def generate_examples(image_ids: Sequence[str]) -> Iterator[Example]:
            for path, name in (members[image_id] for image_id in image_ids):
                with zipfile.ZipFile(path) as archive:
                    yield {"png": archive.read(name)}

        return self._make_shards({key: _get_split(key) for key in members}, generate_examples)


def _decode_example(example: Example) -> CaseData:
    with Image.open(io.BytesIO(example["png"])) as image:
        return CaseData(Volume.from_array(np.asarray(image.convert("RGB"), np.float32)))


def load_div2k_cases(
    preprocessing: Preprocessing, data_dir: Path | None = None, progress: Progress = no_progress
) -> list[Case]:
    """Return DIV2K's cases, with their splits and their metadata for `preprocessing`.

    The first call downloads and prepares them in `data_dir`, and reports to `progress`.
    """
    builder = Div2kPhotos(data_dir=data_dir, progress=progress)
    builder.prepare()
    return [
        replace(case, split=_get_split(case.subject))
        for case in builder.load_cases(_decode_example, preprocessing)
    ]
