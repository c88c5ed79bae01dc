import itertools
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from srzoo import SrzooError
from srzoo.datasets.case import Case, CaseMetadata, Dataset
from srzoo.datasets.splits import split_datasets
from srzoo.datasets.subject_inference import match_subject_pattern
from srzoo.datasets.subjects import identify_subjects


def make_case(name, split=None, fingerprint=None, **fields):
    metadata = CaseMetadata((), None, "", fingerprint or name)
    path = Path(f"{name}.nii.gz")
    return Case(name, "", None, split, subject_path=path, cached_metadata=metadata, **fields)


def infer_subjects(*name_lists):
    datasets = [
        [make_case(name, fingerprint=f"{index} {name}") for name in names]
        for index, names in enumerate(name_lists)
    ]
    return [case.subject for cases in identify_subjects(datasets).cases for case in cases]


def split_cases(*case_lists, seed=0, trained_fingerprints=()):
    datasets = [Dataset(f"dataset {index}", cases) for index, cases in enumerate(case_lists)]
    return list(itertools.chain(*split_datasets(datasets, seed, trained_fingerprints)))


def combine_names(prefixes, suffixes, separator="_"):
    return [f"{prefix}{separator}{suffix}" for prefix in prefixes for suffix in suffixes]


SUBJECT_NAMES = ["anna", "bert", "carl", "Ärztin Dora"]


@pytest.mark.parametrize(
    ("names", "subject_count"),
    [
        (combine_names(["site/sub-A1", "site/sub-A2"], ["ses-1/T1w", "ses-2/odd"], "/"), 2),
        (["T1/IXI012-HH-1211-T1", "T2/IXI012-HH-1211-T2", "T2/IXI013-HH-1212-T2"], 2),
        (combine_names(SUBJECT_NAMES, ["visit 1/scan", "visit 2/scan", "t1n", "odd"], "/"), 4),
        (combine_names(["001", "002", "003"], [f"slice{n}" for n in range(9)], "/"), 3),
        (SUBJECT_NAMES, 4),
        ([f"scan_{n:03}" for n in range(30)], 30),
        ([f"{n}_MR1" for n in range(30)], 30),
        ([f"T1_{n:03}" for n in range(30)], 30),
        ([f"OAS1_{n:04}_MR1" for n in range(30)], 30),
        ([f"BraTS2021_{n:05}_t1n" for n in range(30)], 30),
        (["3fa85f64-5717-4562", "3fa8a001-5717-aa62", "9c2e0d1b-0001-4562"], 3),
        (["anna_2021-03-04", "bert_2021-03-05", "carl_2022-03-04"], 3),
        (
            combine_names(
                ["patient001", "patient002", "patient003"], ["frame01", "frame12", "odd"]
            ),
            3,
        ),
        (combine_names(SUBJECT_NAMES, ["T1", "flair", "tra", "pre"], "-"), 4),
        (combine_names(["T1", "T2", "FLAIR"], SUBJECT_NAMES, "/"), 4),
        (["anna_2019", "anna_2020", "bert_2018", "carl_2017"], 3),
        (combine_names(["pat01"], [f"slice{n:02}" for n in range(20)]), 1),
        (combine_names(["0042"], ["left", "right", "odd"]), 1),
        (combine_names(["p1"], ["003", "004"]), 1),
        (["T1", "T2", "FLAIR"], 1),
    ],
)
def test_identify_subjects_counts_subjects_of_common_layouts(names, subject_count):
    assert len(set(infer_subjects(names))) == subject_count


@pytest.mark.parametrize("suffixes", ["MR1 MR2", "t1n t2f", "x y", "raw brain", "01 02"])
def test_split_datasets_suggests_working_pattern_for_ambiguous_names(suffixes):
    names = combine_names([f"OAS1_{n:04}" for n in range(9)], suffixes.split())
    try:
        subjects = [case.subject for case in split_cases(list(map(make_case, names)))]
    except SrzooError as error:
        pattern = shlex.split(re.search(r"as in (.*), or give", str(error))[1])[1]
        subjects = [match_subject_pattern(name, pattern) for name in names]
    assert subjects == [name[:9] for name in names]


ID_TEMPLATES = [
    "{:03}",
    "{}",
    "P{:02}",
    "patient{:03}",
    "sub-{:02}",
    "OAS1_{:04}",
    "Case{}",
    "site2-{:03}",
]
NON_ID_TOKENS = [
    ["MR1", "MR2"],
    ["v1", "v2", "v3"],
    ["visit1", "visit2"],
    ["M00", "M12", "M24"],
    ["T1", "T2", "FLAIR"],
    ["t1n", "t2f", "mystery"],
    ["STIR", "CISS", "UTE"],
    ["tra", "cor", "sag"],
    ["SA", "LA", "4CH"],
    ["2021-01-10", "2021-06-10", "20220301"],
    ["london", "paris", "rome", "oslo", "bern"],
    ["1", "2", "3"],
    ["slice01", "slice02", "slice03"],
    ["img010", "img011", "img012"],
    ["", "brain"],
]


def respell_id(subject_id, random):
    """Return `subject_id` with random zero padding and letter case."""
    padded = re.sub(r"\d+$", lambda match: f"{int(match[0]):0{random.randint(1, 4)}}", subject_id)
    return random.choice([str, str.lower, str.upper])(padded)


@st.composite
def draw_named_files(draw):
    """Draw a mapping from file name to subject id. A subject may lack some of the files."""
    numbered = st.sampled_from(ID_TEMPLATES).map(
        lambda template: [template.format(n) for n in range(1, 13)]
    )
    ids = draw(numbered | st.just(["Anna", "Bert", "Carl", "Dora", "Emil", "Fay", "Gus", "Hal"]))
    fields = draw(st.lists(st.sampled_from(NON_ID_TOKENS), min_size=1, max_size=3))
    id_index, random = draw(st.integers(0, len(fields))), draw(st.randoms(use_true_random=True))
    separators = [draw(st.sampled_from(["_", "-", ".", " ", "__", "+", *"///"])) for _ in range(4)]
    varies_spelling, varies_order = draw(st.booleans()), draw(st.booleans())
    fraction, files = draw(st.sampled_from([1, 0.7, 0.2])), {}
    for subject_id in ids[: draw(st.integers(3, 12))]:
        combinations = list(itertools.product(*fields))
        file_count = max(1, round(fraction * len(combinations) * random.uniform(0.6, 1)))
        for tokens in random.sample(combinations, file_count):
            spelling = respell_id(subject_id, random) if varies_spelling else subject_id
            index = random.randint(0, len(fields)) if varies_order else id_index
            tokens = [token for token in (*tokens[:index], spelling, *tokens[index:]) if token]
            files["".join(itertools.chain(*zip(["", *separators], tokens, strict=False)))] = (
                subject_id
            )
    return files


@settings(max_examples=400)
@given(draw_named_files(), st.booleans())
def test_split_datasets_keeps_each_subject_in_one_split_or_raises(files, has_two_datasets):
    cases = list(map(make_case, files))
    try:
        cases = split_cases(cases[::2], cases[1::2]) if has_two_datasets else split_cases(cases)
    except SrzooError as error:
        event("raised")
        assert "--subject-pattern" in str(error)
        cases = identify_subjects([cases]).cases[0]  # The grouping that evaluation uses.
    assert len({(files[case.name], case.subject) for case in cases}) == len(set(files.values()))
    assert len({(case.subject, case.split) for case in cases}) == len({c.subject for c in cases})


@pytest.mark.parametrize(
    "names",
    [
        combine_names(["STIR", "ciss", "Ute"], ["P01", "P02", "P03", "P04"], ""),
        combine_names(["anna", "bert", "carl"], ["Stir", "CISS", "9"], ""),
        combine_names(["2019", "2020", "2021"], ["anna", "bert", "carl", "dora"], "/"),
        combine_names(["annaA", "annaB", "bertA", "carlC"], ["T1"], "/"),
        ["1_2", "1_3", "2_1", "3_1"],
    ],
)
def test_identify_subjects_finds_ids_without_separators_and_in_directories(names):
    expected = [re.search(r"P0\d|anna|bert|carl|dora|^\d_", name)[0] for name in names]
    assert len(set(zip(expected, infer_subjects(names), strict=True))) == len(set(expected))


@pytest.mark.parametrize(
    "template",
    ["{other}/{id}_{other}", "{other}/{id}", "{other}/{id}/t1", "{other}/t1_{id}", "{id}/{other}"],
)
@pytest.mark.parametrize("subject_count", [3, 4])
def test_split_datasets_raises_if_directory_and_file_name_are_ambiguous(template, subject_count):
    names = [
        template.format(id=subject_id, other=other)
        for subject_id in SUBJECT_NAMES[:subject_count]
        for other in ("london", "paris", "rome", "oslo")
    ]
    with pytest.raises(SrzooError, match="--subject-pattern"):
        split_cases(list(map(make_case, names)))


@pytest.mark.parametrize(
    ("subject_ids", "file_names"),
    [
        (SUBJECT_NAMES, ["t1.nii", "odd.nii", "other.nii"]),
        (SUBJECT_NAMES, ["stir.nii", "ciss.nii"]),
        (SUBJECT_NAMES, ["2021-01-10/t1.nii", "2021-06-10/t1.nii"]),
        (SUBJECT_NAMES, ["scan1.nii", "scan2.nii"]),
        (SUBJECT_NAMES, ["1.nii", "2.nii"]),
        (SUBJECT_NAMES, ["brain.nii", "knee.nii"]),
        (SUBJECT_NAMES, ["001.png", "002.png"]),
        (SUBJECT_NAMES, ["odd.nii"]),
        (SUBJECT_NAMES, ["{}_t1.nii", "{}_odd.nii"]),
        (["P01", "P02", "P03"], ["odd.nii", "other.nii"]),
    ],
)
def test_identify_subjects_labels_subject_directories_by_name(subject_ids, file_names):
    paths = [Path(id, name.format(id)) for id in subject_ids for name in file_names]
    subjects = identify_subjects([[Case(str(path), "", None, subject_path=path) for path in paths]])
    assert [case.subject for case in subjects.cases[0]] == [path.parts[0] for path in paths]
    assert not subjects.ambiguous_subjects


def test_identify_subjects_keeps_sequence_names_in_labels():
    names = ["anna_stir", "bert_stir", "carl_ciss"]
    assert infer_subjects(names) == names


def test_identify_subjects_ignores_padding_and_case_across_datasets():
    subjects = infer_subjects(
        ["sub-01", "sub-02"], ["PATIENT1", "patient002"], ["x/0001", "y/0002"]
    )
    assert subjects[:2] == subjects[2:4] == subjects[4:]
    assert len(set(subjects)) == 2


def test_identify_subjects_groups_date_directories_by_patient_id():
    cases = [make_case(f"2021-01-1{n}/series-2", patient_id=id) for n, id in enumerate("abab")]
    assert [case.subject for case in identify_subjects([cases]).cases[0]] == list("abab")


@pytest.mark.parametrize(("patient_ids", "subject_count"), [("aab", 2), ("xxx", 3)])
def test_identify_subjects_merges_by_patient_id_unless_all_share_it(patient_ids, subject_count):
    cases = [
        make_case(f"{name}/series-2", patient_id=patient_id)
        for name, patient_id in zip(SUBJECT_NAMES, patient_ids, strict=False)
    ]
    assert len({case.subject for case in identify_subjects([cases]).cases[0]}) == subject_count


def test_split_datasets_gives_subject_one_split_across_datasets():
    t1_cases = [make_case(f"sub-{index:02}_T1") for index in range(25)]
    t2_cases = [make_case(f"sub-{index:02}_T2") for index in range(9, 20)]
    cases = split_cases(t1_cases, t2_cases)
    assert len({(case.subject, case.split) for case in cases}) == 25
    assert {case.split for case in cases[25:]} == {"train", "validation", "test"}


def test_identify_subjects_ignores_token_in_all_names_of_dataset():
    subjects = infer_subjects(["scan_a", "scan_b", "scan_c"], ["c_odd", "d_odd"], ["a_lone"])
    assert subjects[5] == subjects[0] != subjects[1]
    assert subjects[2] == subjects[3] != subjects[4]


@settings(max_examples=25)
@given(st.sets(st.integers(0, 999), min_size=3, max_size=40), st.randoms())
def test_split_datasets_splits_by_subject_independent_of_file_order(subject_ids, random):
    cases = list(map(make_case, combine_names([f"sub-{n}" for n in subject_ids], "ab")))
    splits = {(case.subject, case.split) for case in split_cases(cases)}
    assert len(splits) == len(subject_ids)
    assert {split for _, split in splits} == {"train", "validation", "test"}
    assert {
        (case.subject, case.split) for case in split_cases(random.sample(cases, len(cases)))
    } == splits


def test_split_datasets_depends_on_seed():
    cases = [make_case(str(n)) for n in range(30)]
    assert split_cases(cases, seed=0) != split_cases(cases, seed=1)


def test_split_datasets_holds_out_subjects_that_were_not_trained_on():
    cases, trained = [make_case(str(n)) for n in range(30)], set(map(str, range(24)))
    assert {
        case.name
        for case in split_cases(cases, trained_fingerprints=trained)
        if case.split == "train"
    } == trained


def test_split_datasets_keeps_predefined_splits_and_takes_validation_from_training():
    cases = split_cases(
        [*(make_case(f"train_{name}", "train") for name in "abc"), make_case("d", "test")]
    )
    assert sorted(case.split for case in cases[:3]) == ["train", "train", "validation"]
    assert cases[3].split == "test"


def test_split_datasets_holds_out_test_subject_in_all_datasets():
    predefined = [
        make_case("sub-1", "test"),
        make_case("sub-2", "validation"),
        make_case("sub-3", "train"),
    ]
    other = [make_case(f"sub-{n}_T2", "train") for n in (1, 4, 5)]
    assert [case.split for case in split_cases(other, predefined) if case.subject == "sub-1"] == [
        "test"
    ] * 2


@pytest.mark.parametrize(
    "conflicting_case", [make_case("a_T2", "test"), make_case("z", "validation", fingerprint="a")]
)
def test_split_datasets_rejects_subject_or_image_in_two_predefined_splits(conflicting_case):
    with pytest.raises(SrzooError, match=f"a is in both train/ and {conflicting_case.split}/"):
        split_cases([*(make_case(name, "train") for name in "abc"), conflicting_case])
