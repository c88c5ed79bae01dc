"""The entry points of evaluation, from the settings to the results."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from srzoo.atomic_io import require_writable_directory
from srzoo.datasets.case import Case
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.digests import hash_cases, hash_low_res_inputs
from srzoo.datasets.inspection import require_scorable
from srzoo.datasets.loading import is_photo_dataset, open_dataset
from srzoo.datasets.other_scans import attach_other_scans, find_other_cases
from srzoo.errors import SrzooError, require_choice
from srzoo.evaluation.masks import find_masks
from srzoo.evaluation.methods import (
    EvaluationSample,
    ExternalMethod,
    Method,
    ModelMethod,
    hash_case_files,
)
from srzoo.evaluation.metrics import METRICS
from srzoo.evaluation.results import Conditions, Results
from srzoo.evaluation.scoring import average_by_subject, score_cases
from srzoo.evaluation.selection import select_cases
from srzoo.evaluation.settings import EvalSettings
from srzoo.evaluation.statistics import compare_methods
from srzoo.evaluation.summaries import group_by_recipe, merge_groups, summarise_methods
from srzoo.inference.loading import load
from srzoo.inference.model import Model
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.selector import ModelSelector
from srzoo.models import BASELINES
from srzoo.progress import (
    Progress,
    escape_undecodable,
    format_truncated_list,
    no_progress,
    track_progress,
)

log = logging.getLogger(__name__)

Checkpoint = str | os.PathLike[str] | Model


def evaluate(
    checkpoint: Checkpoint | Sequence[Checkpoint] = (),
    data: str | os.PathLike[str] = "sample",
    *,
    progress: Progress = no_progress,
    **flags: Any,
) -> Results:
    """Score the baselines and each `checkpoint` on `data`, as `eval.py` does.

    Args:
        checkpoint: A `Model`, pretrained name, weights file or run directory, or several.
        data: A dataset's name, or a directory or file of ground-truth images.
        progress: A callback for the progress of reading and scoring.
        **flags: The other flags of `eval.py`. Files are written only if `out` is given.

    >>> srzoo.evaluate(["runs/mine", "mri-kspace-x2"], "my_scans").methods["runs/mine"].psnr
    """
    items: Any = checkpoint if isinstance(checkpoint, list | tuple) else [checkpoint]
    names = _make_unique(
        item.name if isinstance(item, Model) else os.fspath(item) for item in items
    )
    loaded_models = {
        name: item for name, item in zip(names, items, strict=True) if isinstance(item, Model)
    }
    settings, unknown_keywords = EvalSettings.from_keywords(checkpoint=names, data=data, **flags)
    for keyword in unknown_keywords:
        require_choice("keyword", keyword, vars(settings))
    return run_evaluation(settings, progress, loaded_models)


def run_evaluation(
    settings: EvalSettings, progress: Progress, loaded_models: Mapping[str, Model] | None = None
) -> Results:
    """Run the evaluation that `settings` describe, and report to `progress`.

    `loaded_models` are used for the names in `settings.checkpoint` that they cover.
    """
    if settings.predictions and not settings.out:
        raise SrzooError("predictions=True writes files, so it needs out=.")
    checkpoints = _load_checkpoints(settings, loaded_models or {})
    config = _make_degradation_config(settings, checkpoints)
    models = _collect_models(settings, config, checkpoints)
    if settings.out:
        require_writable_directory(settings.out)
    dataset = open_dataset(settings.data, settings, config, progress)
    cards = [method.member.card for method in checkpoints.values()]
    cases, split, excluded_count, candidates = select_cases(
        dataset, config, cards, settings, progress
    )
    require_scorable(cases)
    exam_digests = _hash_exams(cases, settings) if "contrasts" in config.references else {}
    cases = attach_other_scans(cases, registers=False) if exam_digests else cases
    methods: dict[str, Method] = dict(models)
    for value in settings.outputs:
        name, _, directory = ("", "", value) if Path(value).exists() else value.rpartition("=")
        name = _make_unique([*methods, name or directory])[-1]
        methods[name] = ExternalMethod.from_directory(
            Path(directory), cases, config.acquisition.scale
        )

    displayed_index = _find_case_index(cases, settings.case or "")
    ground_truth_paths = (Path(settings.data, case.name) for case in candidates)
    masks = find_masks(settings.masks, cases, ground_truth_paths) if settings.masks else {}
    groups = (
        group_by_recipe(methods) if settings.merge_seeds else {name: [name] for name in methods}
    )
    unique_labels = _make_unique(_make_label(name, method) for name, method in methods.items())
    labels = dict(zip(methods, unique_labels, strict=True))
    conditions = Conditions(
        data=settings.data,
        protocol=config.preprocessing.name,
        degradation=config.acquisition.name,
        split=split,
        foreground=settings.foreground,
        precomputed_inputs=dataset.has_low_res_files,
        masks=bool(masks),
        references=list(config.references) or None,
        **config.acquisition.flags,
    )
    digests, on_prediction = _hash_inputs(cases, methods, masks) | exam_digests, None
    if settings.out:
        from srzoo.evaluation import writers  # Imports matplotlib, which is slow.

        if not settings.overwrite:
            writers.require_no_other_results(settings.out, conditions, digests)
        if settings.predictions:
            model_labels = {name: labels[name] for name in models}
            on_prediction = writers.PredictionWriter(settings.out, model_labels, cases).write

    scoring = score_cases(cases, methods, config, masks or settings.foreground, on_prediction)
    unmerged = list(track_progress(scoring, "Scoring", len(cases), progress))
    merged = [merge_groups(result, groups) for result in unmerged]
    scores = list(dict.fromkeys(score for result in merged + unmerged for score in result.scores))
    summaries = summarise_methods(
        groups, methods, labels, scores, EvaluationSample.from_case(cases[0], config)
    )
    comparisons = [
        comparison
        for metric in METRICS
        for comparison in compare_methods(
            metric, {name: average_by_subject(scores, name, metric) for name in groups}
        )
    ]
    results = Results(
        *(conditions, summaries, comparisons, scores, excluded_count),
        within_slice_count=sum(result.is_within_slice for result in unmerged),
        reference_case_count=sum(result.has_references for result in unmerged),
        reference_methods=[
            name
            for name, (first, *_) in groups.items()
            if config.references and first in models and models[first].member.reference_slots
        ],
    )
    if results.reference_methods and not results.reference_case_count:
        log.warning("No case had a usable reference, so all methods ran without. Use 3D scans.")
    if settings.out:
        run_directories = {
            labels[name]: method.run_directory
            for name, method in models.items()
            if method.run_directory
        }
        writers.write_results(
            settings.out, results, digests, merged, merged[displayed_index], run_directories
        )
    return results


def _find_case_index(cases: Sequence[Case], query: str) -> int:
    """Return the index of the case named `query`, or else of the first whose name contains it."""
    names = [case.name for case in cases]
    if not (matches := [name for name in names if query in name]):
        raise SrzooError(
            f"--case {query} matches none of the scored cases: {format_truncated_list(names)}."
        )
    return names.index(query if query in names else matches[0])


def _hash_inputs(
    cases: Sequence[Case], methods: Mapping[str, Method], masks: Mapping[str, Path]
) -> dict[str, str]:
    """Return digests of everything besides the `Conditions` that determines the scores.

    The keys are stored under `identity` in `results.json`, and are quoted in an error message.
    """

    def get_case_key(case: Case) -> tuple[str, ...]:
        content_key = case.name if case.is_synthetic else case.metadata.fingerprint
        return content_key, case.digests.layout, case.subject

    return {
        "cases or subjects in --data": hash_cases(cases, get_case_key),
        "--low files": hash_low_res_inputs(cases),
        **{
            f"weights, precision or files for {name}": method.get_digest()
            for name, method in methods.items()
        },
        "--masks": hash_case_files(masks),
    }


def _hash_exams(cases: Sequence[Case], settings: EvalSettings) -> dict[str, str]:
    """Return the digest of which of `cases` are each other's references, as `_hash_inputs` does.

    If none are, raise, or warn if `settings` also ask for simulated references.
    """
    other_cases = find_other_cases(cases)
    if not any(other_cases):
        message = (
            f"--references contrasts: no scored case in {settings.data} has another scan of the "
            "same subject and visit."
        )
        if "planes" not in settings.references:
            raise SrzooError(f"{message} Check --subject-pattern, or use --references planes.")
        log.warning("%s Only planes are used.", message)
        return {}
    exams = {
        case.name: sorted(member.metadata.fingerprint for member in [case, *others])
        for case, others in zip(cases, other_cases, strict=True)
    }
    return {"visits in --data": hash_cases(cases, lambda case: tuple(exams[case.name]))}


def _make_unique(names: Iterable[str]) -> list[str]:
    """Return `names`, with its one-based index appended to each duplicate."""
    unique_names: list[str] = []
    for index, name in enumerate(names, start=1):
        unique_names.append(f"{name} ({index})" if name in unique_names else name)
    return unique_names


def _load_checkpoints(
    settings: EvalSettings, loaded_models: Mapping[str, Model]
) -> dict[str, ModelMethod]:
    """Load each of `settings.checkpoint` that is not a baseline, by name."""
    models = {
        name: loaded_models.get(name)
        or load(name, settings.step, scale=settings.scale, precision=settings.precision)
        for name in settings.checkpoint
        if name not in BASELINES
    }
    # A selector has a network for each degradation, so only the other models imply one.
    implied = (
        model.degradation for model in models.values() if not isinstance(model, ModelSelector)
    )
    degradation = settings.degradation or next(implied, None)
    checkpoints = {}
    for name, model in models.items():
        model.validate_options(UpscaleOptions(ensemble=settings.ensemble))
        run_directory = Path(name) if not model.pretrained_name and Path(name).is_dir() else None
        checkpoints[name] = ModelMethod(model, settings.ensemble, run_directory, degradation)
    return checkpoints


def _make_degradation_config(
    settings: EvalSettings, checkpoints: Mapping[str, ModelMethod]
) -> DegradationConfig:
    """Complete `settings` with defaults from `checkpoints` and the data, and validate both."""
    scales = {name: method.model.scale for name, method in checkpoints.items()}
    if len({*scales.values(), settings.scale} - {None}) > 1:
        listing = ", ".join(f"{name} is ×{scale}" for name, scale in scales.items())
        raise SrzooError(f"One evaluation has one scale, but {listing}. Score them separately.")
    is_photo_data = is_photo_dataset(settings.data, settings)
    if is_photo_data and settings.foreground:
        raise SrzooError(f"--foreground is for scans, but --data {settings.data} holds photos.")
    channel_counts = (method.member.channels for method in checkpoints.values())
    first = next(iter(checkpoints.values()), None)
    config = settings.make_config(
        is_photo_data,
        max(channel_counts, default=3 if is_photo_data else 1),
        dataclasses.replace(first.member.card, scale=first.model.scale) if first else None,
    )
    for name, method in checkpoints.items():
        if (method.member.preprocessing.channels or 0) > (config.preprocessing.channels or 0):
            raise SrzooError(
                f"{name} is a photo model, which the {config.preprocessing.name} protocol does "
                "not support. Change --data or --protocol."
            )
    return config


def _collect_models(
    settings: EvalSettings, config: DegradationConfig, checkpoints: Mapping[str, ModelMethod]
) -> dict[str, ModelMethod]:
    """Return the baselines and then `checkpoints`, by their names in the results."""
    acquisition = config.acquisition
    requested_baselines = (name for name in settings.checkpoint if name in BASELINES)
    baselines = [*config.preprocessing.get_baselines(acquisition), *requested_baselines]
    models = {name: ModelMethod(load(name, scale=acquisition.scale)) for name in baselines}
    models |= {name + (settings.ensemble or ""): method for name, method in checkpoints.items()}
    for name, method in models.items():
        # An interpolation kernel works along any axis.
        if not method.model.kernel and method.is_through_plane != acquisition.is_through_plane:
            raise SrzooError(
                f"{name} works {'between' if method.is_through_plane else 'within'} slices, so it "
                f"cannot be scored under --degradation {acquisition.name}. Score it separately."
            )
    return models


def _make_label(name: str, method: Method) -> str:
    """Strip the directories from `name`, since they can identify a user, a site or a patient."""
    suffix = (method.ensemble or "") if isinstance(method, ModelMethod) else ""
    path = Path(name.removesuffix(suffix))
    label = path.absolute().name.removesuffix(".safetensors") + suffix
    return escape_undecodable(label if path.exists() else name)
