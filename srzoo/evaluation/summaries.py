"""Aggregation of the per-case scores into one summary for each method, or group of seeds."""

import json
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from srzoo.datasets.subject_inference import get_common_prefix
from srzoo.errors import SrzooError
from srzoo.evaluation.methods import EvaluationSample, Method, ModelMethod
from srzoo.evaluation.metrics import METRICS
from srzoo.evaluation.results import MethodSummary
from srzoo.evaluation.scoring import CaseResult, Score, average_by_subject, compute_mean_score
from srzoo.evaluation.statistics import compute_margin_of_error
from srzoo.models import Cost, compute_cost
from srzoo.models.registry import get_fields

REPORTED_PIXEL_COUNT = 1280 * 720


def _name_group(names: Sequence[str], used_names: Container[str]) -> str:
    """Name the group of `names` by their common prefix, unless that is among `used_names`."""
    if len(names) == 1:
        return names[0]
    prefix = get_common_prefix(names).rstrip("-_./ (")
    suffix = f", {len(names)} seeds"
    return (prefix if prefix and prefix + suffix not in used_names else names[0]) + suffix


def group_by_recipe(methods: Mapping[str, Method]) -> dict[str, list[str]]:
    """Group the names of `methods` that differ only in their seed, in order, by group name."""
    names_by_recipe, seeds = defaultdict(list), {}
    for name, method in methods.items():
        key = name
        if isinstance(method, ModelMethod) and (card := method.member.card).recipe:
            recipe, seeds[name] = card.recipe | {"seed": None}, card.recipe.get("seed")
            # An older card lacks the fields that its architecture has gained since.
            fields = get_fields(method.member.module)
            values = card.architecture, fields, recipe, card.fingerprints
            key = json.dumps(values, sort_keys=True, default=repr)
        names_by_recipe[key].append(name)
    groups: dict[str, list[str]] = {}
    for names in names_by_recipe.values():
        if len(set(map(seeds.get, names))) < len(names):
            raise SrzooError(
                f"--merge-seeds: {', '.join(names)} do not each have their own seed. Remove the "
                "duplicates from --checkpoint."
            )
        groups[_name_group(names, groups)] = names
    return groups


def merge_groups(result: CaseResult, groups: Mapping[str, Sequence[str]]) -> CaseResult:
    """Return `result` with the mean scores of each of `groups`, and its first method's preview."""
    by_method, scores = {score.method: score for score in result.scores}, []
    for group_name, names in groups.items():
        means = {
            metric: float(np.mean([getattr(by_method[name], metric) for name in names]))
            for metric in METRICS
        }
        scores.append(replace(by_method[names[0]], method=group_name, **means))  # type: ignore[arg-type]
    previews = {group_name: result.previews[names[0]] for group_name, names in groups.items()}
    return replace(result, scores=scores, previews=previews)


def summarise_methods(
    groups: Mapping[str, Sequence[str]],
    methods: Mapping[str, Method],
    labels: Mapping[str, str],
    scores: Sequence[Score],
    timing_sample: EvaluationSample,
) -> dict[str, MethodSummary]:
    """Summarise `scores` for each of `groups`, timing its first method on `timing_sample`.

    A group lists one name, or one for each seed, from the keys of `methods` and `labels`. Gains
    are over the first group.
    """
    summaries: dict[str, MethodSummary] = {}
    baseline_psnr = compute_mean_score(scores, next(iter(groups)), "psnr")
    for group_name, names in groups.items():
        method = methods[names[0]]
        fields = _measure_costs(method, timing_sample) if isinstance(method, ModelMethod) else {}
        for metric in METRICS:
            values = average_by_subject(scores, group_name, metric)
            fields |= {
                metric: float(np.mean(values)),
                f"{metric}_interval": compute_margin_of_error(values),
            }
        if len(names) > 1:
            fields["seed_deviations"] = {
                metric: float(
                    np.std([compute_mean_score(scores, name, metric) for name in names], ddof=1)
                )
                for metric in METRICS
            }
        used_labels = [summary.label for summary in summaries.values()]
        label = _name_group([labels[name] for name in names], used_labels)
        summaries[group_name] = MethodSummary(label, gain=fields["psnr"] - baseline_psnr, **fields)
    return summaries


def _measure_costs(method: ModelMethod, sample: EvaluationSample) -> dict[str, Any]:
    """Return the fields of `MethodSummary` that only a model has."""
    member, acquisition = method.member, sample.config.acquisition
    cost = compute_cost(member.module) if member.params else Cost(0, 0)
    pass_count = {None: 1, "+": 8, "++": 16}[method.ensemble] * len(acquisition.metric_axes)
    trained_for = member.card.degradation
    return {
        "parameters": cost.parameters,
        "multiply_adds": pass_count * cost.multiply_adds * REPORTED_PIXEL_COUNT // member.scale**2,
        "seconds": method.measure_seconds_per_slice(sample),
        "trained_for": None if trained_for == acquisition.name else trained_for,
    }
