"""Writing a scan's outputs, without replacing an input or repeating finished work."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from srzoo.atomic_io import lock_output, write_atomically
from srzoo.batch import companions
from srzoo.batch.inputs import Input, is_error_map, is_upscaled
from srzoo.batch.operation import FileOperation, Output, WritePlan
from srzoo.errors import SrzooError
from srzoo.io import Scan, bids, bids_names, filenames, sidecars, writing
from srzoo.io.dicom import SeriesPart
from srzoo.io.dicom_series import Series

if TYPE_CHECKING:
    from srzoo.inference.problem import Flag

log = logging.getLogger(__name__)


@dataclass
class BatchResult:
    """The outcome for each input of one command."""

    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Outputs that the same operation had already made from the same content."""
    failures: list[SrzooError] = field(default_factory=list)
    failed_inputs: dict[Path, SrzooError] = field(default_factory=dict)
    """Those of `failures` that belong to one scan, by its path."""
    flags: dict[Path, tuple[Flag, ...]] = field(default_factory=dict)
    """The flags of each upscaled output that was computed, or with a report of every one."""

    @contextmanager
    def record_failure(self, input_path: Path | None = None) -> Iterator[None]:
        """Record a `SrzooError` from the block, for any `input_path`, and continue after it."""
        try:
            yield
        except SrzooError as error:
            # A traceback would keep the scan's voxels in memory until the command ends.
            self.failures.append(failure := SrzooError(str(error)))
            self.failed_inputs |= {input_path: failure} if input_path else {}


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, which links and letter case do not change."""
    return (status.st_dev, status.st_ino) if path.exists() and (status := path.stat()) else None


def _name_siblings(path: Path, contents: Mapping[str, bytes]) -> dict[Path, bytes]:
    """Key `contents`, given by extension, by their paths beside the image `path`."""
    return {path.with_name(filenames.get_stem(path) + x): contents[x] for x in contents}


class OutputWriter:
    """Applies `operation` to inputs, and records each output in `result`.

    Args:
        input_files: Files that are never replaced, even with `overwrite`.
        overwrite: Whether other existing files are replaced.
        failures: Errors from finding the inputs, with which `result` starts.
        root: The input directory, if one is converted. Outputs that are up to date are then
            skipped, and sidecars are written.
    """

    def __init__(
        self,
        operation: FileOperation,
        input_files: Iterable[Path],
        overwrite: bool,
        failures: Iterable[SrzooError],
        root: Path | None = None,
    ) -> None:
        self.operation, self.overwrite = operation, overwrite
        self.result = BatchResult(failures=list(failures))
        named_files = [file for item in operation.named_inputs for file in item.list_all_files()]
        self._input_ids = set(map(_get_file_id, [*input_files, *named_files]))
        self._is_directory = root is not None
        self._bids_root = root if root is not None and bids.is_bids_dataset(root) else None
        self._renames_images = bool(self._bids_root) and operation.is_upscaling
        self._scan_names: dict[Path, str] = {}

    def convert_input(self, item: Input, output_path: Path, is_exact_path: bool = False) -> None:
        """Write the result for `item` to `output_path`, or in BIDS to its derivative name.

        Each part of a DICOM series adds its postfix to the name, unless the series has one part
        and `is_exact_path` is set.
        """
        is_series, description = isinstance(item.source, Series), None
        if is_series:  # Its conversion is slow, and a finished series of one part needs none.
            description = self._describe_output(item)
            if self._skip_if_finished(self._locate_output(output_path, description, False)):
                return
        with self.operation.open_input(item) as parts:
            description, stem = (
                description or self._describe_output(item),
                filenames.get_stem(output_path),
            )
            for part in parts:
                postfix = "" if is_exact_path and len(parts) == 1 else part.postfix
                path = output_path.with_name(stem + postfix + output_path.name[len(stem) :])
                output = self._locate_output(path, description, len(parts) == 1)
                if not self._skip_if_finished(output):
                    self._write_scan(part, output, is_series)
                elif not self.operation.aligns_scans:  # The digest then omits the gradients.
                    tables = companions.build_gradient_files(part.gradient_files, part.scan, None)
                    self.write_files(_name_siblings(output.gradient_path, tables))

    def write_files(self, contents: Mapping[Path, bytes], is_own: bool = False) -> None:
        """Write each file of `contents` that does not already hold its bytes.

        With `is_own`, existing files are known to be srzoo's, and need no `overwrite`.
        """
        changed_paths = [
            path for path in contents if not path.is_file() or path.read_bytes() != contents[path]
        ]
        for path in changed_paths:
            is_own_sidecar = companions.differs_only_in_quality(path, contents[path])
            self._require_replaceable([path], is_own or is_own_sidecar)
        for path in changed_paths:
            write_atomically(path, contents[path])

    def _require_replaceable(self, paths: Iterable[Path], is_own: bool = False) -> None:
        for path in filter(Path.exists, paths):
            if _get_file_id(path) in self._input_ids:
                raise SrzooError(
                    f"{path} is an input, which is never replaced. Choose another name."
                )
            if not (self.overwrite or is_own):
                state = (
                    "was made from other content or settings" if self._is_directory else "exists"
                )
                raise SrzooError(f"{path} {state}. Choose another name, or pass --overwrite.")

    def _reserve_paths(self, paths: Iterable[Path], scan: Scan) -> None:
        """Record that `paths` are outputs of `scan`, or raise if another scan has one of them."""
        for path in paths:
            if (name := self._scan_names.setdefault(path, scan.name)) != scan.name:
                raise SrzooError(f"{name} and {scan.name} would both write {path}. Rename one.")

    def _describe_output(self, item: Input) -> str:
        """Return the operation's description, with a digest that also covers `item`'s content.

        Released versions stored this digest in headers, so the hashed bytes must not change.
        """
        settings_key = repr((self.operation.description, item.slice_axis)).encode()
        content_key = item.hash_content() + self.operation.hash_dependencies(item)
        digest = hashlib.sha256(settings_key + content_key)
        return f"{self.operation.description.rpartition(' ')[0]} {digest.hexdigest()[:12]}"

    def _locate_output(self, path: Path, description: str, is_only_part: bool) -> Output:
        """Return the output with `description` for an input whose mirrored path is `path`."""
        error_map_path = path.with_name(filenames.get_stem(path) + filenames.ERROR_MAP_SUFFIX)
        gradient_path = path
        if self._renames_images and bids_names.parse_entities(path.name):
            name = filenames.get_stem(path) + ".nii.gz"
            error_map_path = path.with_name(
                bids_names.derive_name(name, bids_names.ERROR_MAP_LABEL)
            )
            if is_upscaled(writing.read_description(path)):
                log.warning(
                    "%s has the name that srzoo 0.3 gave it. Delete it and its sidecar.", path
                )
            path = path.with_name(bids_names.derive_name(path.name))
            # BIDS allows no `desc` on gradient tables, so the image inherits those of its raw name.
            if bids_names.has_derivative_entity(gradient_path.name):
                gradient_path = path
        is_current = (
            self._is_directory
            and not self.overwrite
            and writing.read_description(path) == description
        )
        is_only_scan = is_only_part and not self._is_directory
        return Output(path, error_map_path, gradient_path, description, is_current, is_only_scan)

    def _skip_if_finished(self, output: Output) -> bool:
        """Record `output` as skipped if all its files are up to date, and return whether it was."""
        is_finished = self.operation.is_finished(output)
        self.result.skipped += [output.path] if is_finished else []
        return is_finished

    def _write_scan(self, part: SeriesPart, output: Output, is_series: bool) -> None:
        scan, path = part.scan, output.path
        image_paths = [] if output.is_current else filenames.get_image_files(path)
        writing.require_compatible_format(path, scan)
        self._reserve_paths([path], scan)
        self._require_replaceable(image_paths)
        if not (plan := self.operation.make_write_plan(scan, output)):
            self.result.skipped += [path] if output.is_current else []
            return
        self._reserve_paths(plan.extra_paths, scan)
        has_gradients = is_series or self._is_directory or self.operation.aligns_scans
        gradient_files = part.gradient_files if has_gradients else []
        has_sidecar = is_series or bool(
            self._is_directory and (self._bids_root or scan.sidecar().fields)
        )
        contents, error_map_contents = self._build_companions(
            scan, plan, output, has_sidecar, gradient_files
        )
        with lock_output(path, *image_paths, *plan.extra_paths, *contents, *error_map_contents):
            self._require_replaceable(image_paths)
            for extra_path in plan.extra_paths:
                is_own = is_error_map(writing.read_description(extra_path))
                self._require_replaceable([extra_path], is_own)
            # These come first, since the image marks the scan as finished.
            self.write_files({} if output.is_current else contents)
            self.write_files(error_map_contents, is_own=True)
            if output.is_current and has_sidecar and plan.quality_fields:
                self._update_quality_fields(output.sidecar_path, plan)
            plan.write()
        self.result.written.append(path)
        self.result.flags |= {path: plan.flags} if plan.quality_fields else {}

    def _update_quality_fields(self, path: Path, plan: WritePlan) -> None:
        """Replace them in the sidecar at `path`, and keep any edits of its other fields."""
        if path.exists():
            fields = sidecars.read_json_object(path) | {companions.QUALITY_KEY: plan.quality_fields}
            self.write_files({path: sidecars.encode_json(fields)}, is_own=True)

    def _build_companions(
        self,
        scan: Scan,
        plan: WritePlan,
        output: Output,
        has_sidecar: bool,
        gradient_files: Sequence[Path],
    ) -> tuple[dict[Path, bytes], dict[Path, bytes]]:
        """Return the files that accompany the image, and in BIDS those of its error map."""
        tables = companions.build_gradient_files(gradient_files, scan, plan)
        contents = _name_siblings(output.gradient_path, tables)
        error_map_contents = {}
        if has_sidecar or plan.sidecar_fields:
            fields = companions.build_sidecar_fields(scan, plan, output.path)
            if root := self._bids_root:
                fields = companions.add_derivative_fields(
                    fields, scan, plan, output.path, root, self._renames_images
                )
                if output.error_map_path in plan.extra_paths:
                    sidecar = sidecars.encode_json(companions.build_error_map_fields(fields))
                    error_map_contents = _name_siblings(output.error_map_path, {".json": sidecar})
            fields |= {companions.QUALITY_KEY: plan.quality_fields} if plan.quality_fields else {}
            contents[output.sidecar_path] = sidecars.encode_json(fields)
        return contents, error_map_contents
