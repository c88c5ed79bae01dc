"""`srzoo list`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from srzoo.cli.display import console, print_table
from srzoo.cli.flags import parse_flags


@dataclass(frozen=True)
class ListCommand:
    """Show the pretrained models, and the architectures with their fields."""

    sizes: bool = False
    """Also count every architecture's parameters and cost at ×2, which takes some seconds."""


def run_list(argv: Sequence[str], program: str) -> None:
    """Run `srzoo list` with `argv`. `program` is its name in usage messages."""
    command = parse_flags(ListCommand, argv, program)
    _print_pretrained()
    _print_architectures(command.sizes)


def _format_cost(module: Any) -> list[str]:
    from srzoo.models import compute_cost

    return [f"{count:,}" for count in compute_cost(module)]


def _print_pretrained() -> None:
    from srzoo.inference import loading, selector

    rows = []
    for model in map(
        loading.load, sorted({*loading.list_pretrained_names()} - {selector.SELECTOR_NAME})
    ):
        psnr, baseline_psnr = model.card.validation_psnr or 0, model.card.baseline_psnr or 0
        score = f"{psnr:.2f} ({psnr - baseline_psnr:+.2f})"
        rows.append([model.name, model.card.architecture, *_format_cost(model.module), score])
    print_table(
        ["Pretrained", "Network", "Parameters", "Cost", "PSNR, dB"], rows, text_column_count=2
    )
    console.print(
        f"{selector.SELECTOR_NAME}, the default, chooses for each scan among "
        f"{', '.join(selector.MEMBER_NAMES)}.\n"
        "Cost is in multiply-adds per low-resolution pixel, or 2×2 voxels between slices.\n"
        "PSNR is on the model's validation scans, with its gain over bicubic or the spline."
    )


def _print_architectures(show_cost: bool) -> None:
    from srzoo.models import baselines, registry

    rows = []
    base_fields_by_class: dict[type, dict[str, Any]] = {}
    for name, preset in registry.ARCHITECTURES.items():
        # A variant shows only the fields in which it differs from the first preset of its class.
        fields = registry.get_fields(preset.module)
        base_fields = base_fields_by_class.setdefault(type(preset.module), fields)
        flags = " ".join(
            f"{field}={value}"
            for field, value in fields.items()
            if field not in ("scale", "degradation")
            and (base_fields is fields or value != base_fields[field])
        )
        rows.append(
            [name, preset.summary, flags, *(_format_cost(preset.module) if show_cost else [])]
        )
    headers = ["Architecture", "Summary", "Fields", *(["Parameters", "Cost"] if show_cost else [])]
    print_table(headers, rows, text_column_count=3)
    console.print(f"Baselines: {', '.join(baselines.BASELINES)}.")
