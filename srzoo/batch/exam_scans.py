"""The open scans of one exam. Each is read once, and each pair is registered once."""

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from srzoo.batch.inputs import Input
from srzoo.errors import SrzooError
from srzoo.estimation.registration import RegistrationError
from srzoo.geometry import ImageType, RigidTransform, Volume
from srzoo.inference.references import Reference
from srzoo.io import Scan, bids_names, filenames
from srzoo.io.dicom import SeriesPart
from srzoo.progress import format_truncated_list

MAX_MOTION_DIFFERENCE = 0.5
"""In mm. Images whose motions differ by less, such as two echoes, move a mask equally well."""


@dataclass(eq=False)
class Member:
    """One scan of an exam."""

    item: Input
    scan: Scan
    index: int
    """Its position in the order of opening."""
    labels: bool | None
    """Whether it is a label map, if `--labels` says so."""

    @cached_property
    def _outcome(self) -> Reference | SrzooError:
        try:
            reference = Reference.from_scan(self.scan)
        except SrzooError as error:
            return SrzooError(str(error))
        if self.labels is None:
            return reference
        image_type = ImageType.LABELS if self.labels else ImageType.INTENSITY
        return replace(reference, volume=replace(reference.volume, image_type=image_type))

    def read_reference(self) -> Reference:
        """Return it as a reference, or raise if it is unreadable or has no position."""
        if isinstance(self._outcome, SrzooError):
            raise SrzooError(str(self._outcome))
        return self._outcome

    @property
    def image_type(self) -> ImageType | None:
        """The type of its values, or None if `read_reference` raises."""
        return None if isinstance(self._outcome, SrzooError) else self._outcome.volume.image_type

    @property
    def is_intensity(self) -> bool:
        """Whether it is an intensity image that can be registered."""
        return self.image_type is ImageType.INTENSITY

    def select_images_on_grid(self, others: Iterable[Member]) -> list[Member]:
        """Return the intensity images among `others` on its grid whose names match it best."""

        def score_name(other: Member) -> tuple[int, bool, bool]:
            return _score_name(Path(self.scan.name), Path(other.scan.name))

        on_grid = (x for x in others if not x.scan.grid.get_changed_axes(self.scan.grid))
        for _, group in itertools.groupby(
            sorted(on_grid, key=score_name, reverse=True), score_name
        ):
            if images := [other for other in group if other.is_intensity]:
                return images
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class _CachedReference(Reference):
    """A reference whose motion comes from its exam, and only if the network has a slot for it."""

    find_motion: Callable[[], RigidTransform]

    def register_to(self, fixed: Volume) -> Self:
        return replace(self, motion=self.find_motion())


class ExamScans(contextlib.ExitStack):
    """Opens scans and registers them. Converted DICOM series are removed when the context ends."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[Hashable, tuple[list[SeriesPart], list[Member]] | SrzooError] = {}
        self._motions: dict[tuple[Member, Member], RigidTransform | str] = {}
        self._indices = itertools.count()
        # A cached error's traceback refers to this object, which would keep the voxels in memory.
        self.callback(self._opened.clear)
        self.callback(self._motions.clear)

    def open_input(
        self, item: Input, labels: bool | None = None
    ) -> tuple[list[SeriesPart], list[Member]]:
        """Return the parts of `item` and a member for each. `labels` overrides their type."""
        if (key := _identify_input(item)) not in self._opened:
            try:
                parts = self.enter_context(item.open_parts())
                members = [Member(item, x.scan, next(self._indices), labels) for x in parts]
                self._opened[key] = parts, members
            except SrzooError as error:
                self._opened[key] = error
        if isinstance(outcome := self._opened[key], SrzooError):
            raise outcome
        return outcome

    def open_members(self, inputs: Iterable[Input], labels: bool | None = None) -> list[Member]:
        """Return the members of the `inputs` that can be opened. `labels` overrides their type."""
        members = []
        for item in inputs:
            with contextlib.suppress(SrzooError):  # It is reported when `item` is converted.
                members += self.open_input(item, labels)[1]
        return members

    def get_member(self, scan: Scan) -> Member:
        """Return the member for `scan`, a part that `open_input` returned."""
        opened = (x[1] for x in self._opened.values() if not isinstance(x, SrzooError))
        return next(member for members in opened for member in members if member.scan is scan)

    def find_motion(self, fixed: Member, moving: Member) -> RigidTransform:
        """Return what takes `moving` onto the anatomy of `fixed`, or raise `RegistrationError`."""
        if fixed is moving:
            return RigidTransform()
        if fixed.index > moving.index:  # One direction, whichever output needs the pair first.
            return self.find_motion(moving, fixed).inverse
        if (fixed, moving) not in self._motions:
            try:
                motion = moving.read_reference().register_to(fixed.read_reference().volume).motion
                assert motion
                self._motions[fixed, moving] = motion
            except RegistrationError as error:
                self._motions[fixed, moving] = str(error)
        if isinstance(outcome := self._motions[fixed, moving], str):
            raise RegistrationError(outcome)
        return outcome

    def make_references(self, fixed: Member, others: Iterable[Member]) -> list[Reference]:
        """Return `others`, except for `fixed` itself, as references for `fixed`."""
        return [
            _CachedReference(
                **vars(other.read_reference()), find_motion=partial(self.find_motion, fixed, other)
            )
            for other in others
            if other is not fixed
        ]

    def select_followed_image(self, mask: Member, images: Sequence[Member], like: Member) -> Member:
        """Return the image that `mask` follows, of the equally well matching `images`.

        Several are an error, unless they have the same motion relative to `like`.
        """
        first, *others = images
        if not all(self._have_same_motion([first, other], like) for other in others):
            names = format_truncated_list([image.scan.name for image in images])
            raise SrzooError(
                f"{mask.scan.name} must follow its image, and its grid and name fit {names} "
                "equally well. Rename it so that its name contains that of its image, or upscale "
                "it on its own with --like, and with its image as --reference."
            )
        return first

    def _have_same_motion(self, images: Sequence[Member], like: Member) -> bool:
        try:
            matrices = np.array([self.find_motion(like, image).matrix for image in images])
        except RegistrationError:
            return False
        grid = images[0].scan.grid
        corners = np.array([*itertools.product(*((0, length) for length in grid.shape), [1])])
        shifts = (matrices - matrices[0]) @ grid.affine @ corners.T
        return bool(np.linalg.norm(shifts, axis=1).max() < MAX_MOTION_DIFFERENCE)


def _identify_input(item: Input) -> Hashable:
    """Return a key that is equal for a scan that a flag names and that a directory holds."""
    if isinstance(source := item.source, Path):
        # The file's own link is not resolved: DataLad links equal files to one object.
        return source.parent.resolve() / source.name
    return frozenset(
        (header.path.resolve(), header.positions, header.orientation) for header in source.headers
    )


def _split_words(path: Path) -> set[str]:
    """Return the words of a file name. A BIDS entity counts as a whole, and by its label."""
    stem = filenames.get_stem(path)
    entities = bids_names.parse_entities(stem)
    words = re.split(r"[\W_]+", stem.rpartition("_")[2] if entities else stem)
    words += [word for key, label in entities.items() for word in (f"{key}-{label}", label)]
    return {word.lower() for word in words}


def _score_name(mask_path: Path, image_path: Path) -> tuple[int, bool, bool]:
    """Rank by shared words, then by having no other words, then by sharing the directory."""
    mask_words, image_words = _split_words(mask_path), _split_words(image_path)
    is_sibling = mask_path.parent == image_path.parent
    return len(mask_words & image_words), image_words <= mask_words, is_sibling
