"""Evaluate and time every bundled in-plane model and baseline, and plot PSNR against time.

usage: python -m benchmarks.pretrained TEST_SCANS PLOT.png
"""

import sys
import timeit

import numpy as np
from matplotlib.figure import Figure

import srzoo
from benchmarks.markdown import print_header, print_row
from benchmarks.synthetic_inputs import make_scan
from srzoo.inference.loading import list_pretrained_names
from srzoo.runtime import compilation

CASE_GROUPS = {"IXI T1": "-T1.png", "IXI T2": "-T2.png", "Clinical volumes": ".nii.gz"}
"""The file name suffix of each group of cases."""
BASELINES = ["bicubic", "zero-fill"]


def time_volume(model: srzoo.Model, degradation: str) -> float:
    """Return the seconds of a warm `model` for an output of 240×240×96 under `degradation`."""
    low_res = srzoo.degrade(make_scan((240, 240, 96)), model.scale, degradation)
    model.upscale(low_res[..., :4])
    return min(timeit.repeat(lambda: model.upscale(low_res), number=1, repeat=2))


def main(scans: str, plot_path: str) -> None:
    # Each model first runs on every size of the test scans, and the timed size must not be padded.
    compilation.EXACT_SHAPE_COUNT = sys.maxsize
    models = [srzoo.load(name) for name in list_pretrained_names() if name != "mri"]
    models = [model for model in models if model.card.degradation in ("kspace", "bd")]
    tasks = sorted({(model.card.degradation, model.scale) for model in models})
    tasks.sort(key=lambda task: task[0] != "kspace")
    figure = Figure((10, 6), layout="constrained")
    print_header("Task", "Method", "PSNR", "SSIM", *CASE_GROUPS, "Worst case", "Seconds")
    for (degradation, scale), axes in zip(tasks, figure.subplots(2, 3).ravel(), strict=True):
        task_name = f"{degradation} ×{scale}"
        task_models = [m for m in models if (m.card.degradation, m.scale) == (degradation, scale)]
        results = srzoo.evaluate(task_models, scans)
        cases = np.array([score.case for score in results.scores if score.method == "bicubic"])
        psnr = {
            name: np.array([score.psnr for score in results.scores if score.method == name])
            for name in results.methods
        }
        for model in [*(srzoo.load(name, scale=scale) for name in BASELINES), *task_models]:
            summary, seconds = results.methods[model.name], time_volume(model, degradation)
            gain = psnr[model.name] - psnr["bicubic"]
            margin = (psnr[model.name] - np.maximum(*(psnr[name] for name in BASELINES))).min()
            print_row(
                task_name,
                model.name,
                f"{summary.psnr:.2f}",
                f"{summary.ssim:.4f}",
                *(f"{gain[np.char.endswith(cases, s)].mean():+.2f}" for s in CASE_GROUPS.values()),
                "" if model.is_baseline else f"{margin:+.2f}",
                f"{seconds:.2f}",
            )
            colour, alignment, shift = (
                ("C7", "left", 6) if model.is_baseline else ("C0", "right", -6)
            )
            axes.plot(seconds, summary.psnr, "o", color=colour)
            offset = {"xytext": (shift, -3), "textcoords": "offset points"}
            axes.annotate(model.name, (seconds, summary.psnr), ha=alignment, fontsize=8, **offset)
        axes.set(xscale="log", xlim=(0.01, 10), title=task_name)
        axes.margins(y=0.1)
    figure.supxlabel("Seconds for a volume of 240×240×96")
    figure.supylabel("Test PSNR, dB")
    figure.savefig(plot_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
