"""Comparison with another tool's files, and the report and tables that are meant for sharing."""

import json
import shutil
from html.parser import HTMLParser

import nibabel as nib
import pytest

import srzoo

MARKUP_NAME = r"<script>a|b_c & $\input{x}$ 5%"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def external_directory(scan_directory, tmp_path_factory):
    """Another tool's zero-filled predictions: a flat directory, with a suffix on each name."""
    directory = tmp_path_factory.mktemp("external")
    for path in scan_directory.rglob("*.gz"):
        image = nib.load(path)
        prediction = srzoo.load("zero-fill").upscale(srzoo.degrade(image.get_fdata()))
        output_path = directory / path.name.replace(".nii.gz", "_x2.nii")
        nib.save(nib.Nifti1Image(prediction, image.affine), output_path)
    return directory


@pytest.fixture(scope="module")
def output_directory(run_directory, external_directory, scan_directory, tmp_path_factory):
    """The results of a run whose training data is erased, and of a tool named with markup."""
    directory = tmp_path_factory.mktemp("out")
    run_copy = shutil.copytree(run_directory, directory / "jane's secret/mine")
    for path in run_copy.glob("checkpoints/*/card/metadata"):
        card = json.loads(path.read_text()) | {"fingerprints": [], "split": {}}
        path.write_text(json.dumps(card))
    outputs = f"{MARKUP_NAME}={external_directory}"
    srzoo.evaluate(run_copy, scan_directory, outputs=outputs, out=directory)
    return directory


def test_evaluate_scores_external_files_on_same_cases(scan_directory, external_directory):
    methods = srzoo.evaluate(data=scan_directory, outputs=f"external={external_directory}").methods
    assert methods["external"].psnr == pytest.approx(methods["zero-fill"].psnr)
    assert methods["external"].psnr_interval == pytest.approx(methods["zero-fill"].psnr_interval)


def test_evaluate_names_missing_or_misshapen_external_file(
    scan_directory, external_directory, make_phantom, write_nifti, tmp_path
):
    path = next(shutil.copytree(external_directory, tmp_path / "external").glob("sub-02*"))
    write_nifti(path, make_phantom(shape=(16, 16, 3)))
    with pytest.raises(srzoo.SrzooError, match=r"sub-02_T1w_x2.nii has the shape \(16, 16, 3\)"):
        srzoo.evaluate(data=scan_directory, outputs=path.parent)
    path.unlink()
    with pytest.raises(srzoo.SrzooError, match="has no file for sub-02"):
        srzoo.evaluate(data=scan_directory, outputs=path.parent)


def test_report_is_self_contained_and_shows_three_cases(output_directory):
    page = ParsedPage((output_directory / "report.html").read_text())
    assert all(url.startswith("data:image/png;base64,") for url in page.urls)
    # Two plots; and for each case three images of each of four methods, and two of the truth.
    assert len(page.urls) == 2 + 3 * (4 * 3 + 2)
    for rank in ("Best", "Median", "Worst"):
        assert f"{rank} case: subject" in page.text
    assert (output_directory / "curves.png").exists()


@pytest.mark.parametrize("filename", ["report.html", "table.md", "table.tex"])
def test_report_and_tables_name_no_subject_or_directory(output_directory, scan_directory, filename):
    text = (output_directory / filename).read_text()
    assert "mine" in text
    for private_text in ("sub-0", "secret", str(scan_directory)):
        assert private_text not in text


def test_report_and_tables_escape_method_names(output_directory):
    page = ParsedPage((output_directory / "report.html").read_text())
    assert "script" not in page.tags
    assert MARKUP_NAME in page.text
    markdown = (output_directory / "table.md").read_text()
    assert r"| \<script\>a\|b\_c \& \$\\input{x}\$ 5% |" in markdown
    latex = (output_directory / "table.tex").read_text()
    assert r"b\_c \& \$\textbackslash{}input\{x\}\$ 5\% &" in latex


def test_results_json_holds_intervals_costs_and_every_pair(output_directory):
    summary = json.loads((output_directory / "results.json").read_text())
    method = next(method for method in summary["methods"].values() if method["label"] == "mine")
    for key in ("psnr_interval", "parameters", "multiply_adds", "seconds"):
        assert method[key] > 0
    assert len(summary["comparisons"]) == 4 * 6


def test_results_json_keeps_released_keys(output_directory):
    summary = json.loads((output_directory / "results.json").read_text())
    assert " ".join(summary) == (
        "format data protocol degradation split foreground ready_made masks scale window "
        "slice_thickness slice_spacing axis slice_profile references cases subjects left_out "
        "methods comparisons identity"
    )
    assert " ".join(summary["methods"]["bicubic"]) == (
        "label psnr psnr_interval ssim ssim_interval nrmse nrmse_interval hfen hfen_interval gain "
        "parameters multiply_adds seconds trained_for seed_deviations"
    )
    assert " ".join(summary["comparisons"][0]) == "metric first second difference p p_holm"
    assert list(summary["identity"]) == [
        "cases or subjects in --data",
        "--low files",
        *(f"weights, precision or files for {name}" for name in summary["methods"]),
        "--masks",
    ]
