"""`srzoo train` and `srzoo eval`. JAX is imported only after the flags are parsed."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from srzoo.cli import flags
from srzoo.cli.display import console, print_table, show_progress
from srzoo.cli.imports import import_without_optional_dependencies
from srzoo.evaluation.settings import EvalSettings
from srzoo.training.settings import TrainSettings, read_settings


def run_train(argv: Sequence[str], program: str) -> None:
    """Run `srzoo train` with `argv`. `program` is its name in usage messages."""
    if settings_paths := flags.extract_paths("settings", argv, program)[0]:
        argv = flags.append_defaults(argv, read_settings(settings_paths[-1]))
    settings, model_argv = flags.parse_known_flags(TrainSettings, argv, program)
    import_without_optional_dependencies("nibabel", "tensorboardX")
    from srzoo.training.train import run_training

    def get_model_fields(module: Any) -> dict[str, Any]:
        """Parse the flags that only `module`, the selected architecture, defines."""
        return flags.parse_model_fields(module, model_argv, program, TrainSettings)

    console.quiet = settings.process_id > 0  # Only the primary process prints, except for errors.
    with show_progress() as progress:
        workdir = run_training(settings, get_model_fields, progress)
    console.print(
        f"The run is in {workdir}. Score it with: srzoo eval --checkpoint {workdir} --data DATA"
    )


def run_eval(argv: Sequence[str], program: str) -> None:
    """Run `srzoo eval` with `argv`. `program` is its name in usage messages."""
    settings = flags.parse_flags(EvalSettings, argv, program)
    import_without_optional_dependencies("nibabel")
    from srzoo.evaluation import evaluate, tables, writers

    candidates = (Path("results", str(index)) for index in itertools.count(1))
    directory = settings.out or next(path for path in candidates if not path.exists())
    with show_progress() as progress:
        results = evaluate.run_evaluation(dataclasses.replace(settings, out=directory), progress)

    for build_table in (tables.build_cost_table, tables.build_score_table):
        table = build_table(results, full_names=True)
        print_table(table.headers, table.rows, table.text_column_count)
        console.print(table.caption)
    console.print(
        f"The results are in {directory}. Look at {directory / writers.COMPARISON_FILENAME} and "
        f"{directory / writers.REPORT_FILENAME}."
    )
