"""Briefly train a reduced form of every architecture, and print its gain over bicubic on `bd`.

usage: python -m reliability.convergence SCANS [NAME...]

SCANS has train/ and validation/. Only a hundred PNG files of each are used, to start quickly.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import srzoo
from srzoo.models.registry import get_fields

REDUCED_FIELDS = {
    "blocks": 1,
    "stages": 1,
    "groups": 1,
    "modules": 1,
    "features": 32,
    "growth": 16,
    "layers": 4,
}


def make_train_options(name: str, data_directory: Path) -> dict[str, Any]:
    """Return the keywords of `srzoo.train` for the architecture `name` on `data_directory`."""
    module = srzoo.create(name)
    fields = get_fields(module)
    options: dict[str, Any] = {key: size for key, size in REDUCED_FIELDS.items() if key in fields}
    options |= {"data": data_directory, "steps": 400, "patch_size": module.get_valid_size(12)}
    options |= {"features": 36} if "heads" in fields else {}
    if module.channels > 1:
        # The PNG files are single slices, and a volume needs at least one feature per slice.
        options |= {"data": "synthetic", "features": 128, "steps": 1500, "patch_size": 8}
    return options | {"recipe": "fast", "degradation": "bd", "validate_every": options["steps"]}


def main(scans: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data_directory = Path(scratch, "data")
        for split in ("train", "validation"):
            (data_directory / split).mkdir(parents=True)
            for path in sorted(Path(scans, split).glob("*.png"))[:100]:
                (data_directory / split / path.name).symlink_to(path.resolve())
        for name in names or srzoo.list_models(pretrained=False):
            options = make_train_options(name, data_directory)
            card = srzoo.train(name, **options, workdir=Path(scratch, name)).card
            print(f"{name}: {card.validation_psnr - card.bicubic_psnr:+.2f} dB", flush=True)
        if not names:
            results = srzoo.evaluate("nlm", data_directory, split="validation", degradation="bd")
            print(f"nlm: {results.methods['nlm'].gain:+.2f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
