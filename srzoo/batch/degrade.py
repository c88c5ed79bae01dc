"""Writing the low-resolution inputs that an evaluation simulates, for other tools to upscale."""

import hashlib
import logging
from pathlib import Path

from srzoo.batch.operation import FileOperation, Output, WritePlan
from srzoo.batch.settings import DegradeSettings
from srzoo.datasets import case, directory, loading
from srzoo.errors import SrzooError
from srzoo.geometry import format_shape, split_volumes
from srzoo.io import Scan
from srzoo.io.writing import write_scan

log = logging.getLogger(__name__)


class DegradeOperation(FileOperation):
    """Degrades each scan as `settings` specify, with defaults that suit `input_path`'s images."""

    def __init__(self, settings: DegradeSettings, input_path: Path) -> None:
        has_photos = loading.is_photo_dataset(str(input_path.absolute()), settings)
        self._config, self._axis = settings.make_config(has_photos, channels=3), settings.axis
        acquisition, preprocessing = self._config.acquisition, self._config.preprocessing
        # Released versions stored the digest of this text in headers, so it must not change.
        digest_key = f"({acquisition.digest_key}, {preprocessing.name!r}, {self._axis})"
        digest = hashlib.sha256(digest_key.encode()).hexdigest()[:12]
        self.description = f"srzoo degrade {acquisition.name} {digest}"
        self.accepts_photos = preprocessing.is_for_photos

    def make_write_plan(self, scan: Scan, output: Output) -> WritePlan | None:
        """Degrade `scan` for `output`, or return None if it is unusable as ground truth."""
        try:
            case_data = directory.read_ground_truth(scan, self._config, self._axis)
        except case.UnusableCaseError as reason:
            log.info("Skipped, as %s: %s.", reason, scan.name)
            return None
        try:
            low_res, _ = self._config.make_pair(case_data)
        except SrzooError as error:
            raise SrzooError(f"Cannot degrade {scan.name}. {error}") from error
        acquisition, grid = self._config.acquisition, low_res.to_file_orientation().grid

        def write_output() -> None:
            volumes = map(low_res.with_voxels, split_volumes(low_res.voxels))
            write_scan(output.path, scan, volumes, output.description)
            log.info(
                "%s: %s to %s, %s, slice axis %d.",
                output.path,
                format_shape(scan.shape),
                format_shape(scan.get_shape_on(grid)),
                acquisition,
                low_res.slice_axis,
            )

        return WritePlan(
            write_output,
            grid,
            low_res.slice_axis,
            sidecar_fields=acquisition.sidecar_fields if scan.grid.in_mm else {},
        )
