"""Sidecars, tables and gradient files: as people save them, and as they follow a new grid."""

import json

import numpy as np
import pytest

from srzoo.errors import SrzooError
from srzoo.geometry.grid import Grid
from srzoo.geometry.transforms import RigidTransform
from srzoo.io import bids, gradients, sidecars

FIELDS = {"SliceThickness": 3, "MRAcquisitionType": "2D"}
STACK = Grid((8, 8, 3), np.diag([1, 1, 4, 1.0]))
PARTICIPANTS = "participant_id\tage\tsex\nsub-01\t31.5\tF\nsub-02\tn/a\tM\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["scan.json", "scan.JSON", "SCAN.json"])
def test_read_sidecar_accepts_windows_files_in_any_letter_case(tmp_path, encoding, name):
    text = json.dumps({key.lower(): FIELDS[key] for key in FIELDS}, indent=2) + "\n\n"
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert sidecars.read_sidecar(tmp_path / "scan.nii").fields == FIELDS


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [('{"A": "ä"}'.encode("cp1252"), "Save it as UTF-8"), (b'{"A": 1,}', "line 1 column 8")],
)
def test_read_sidecar_names_cause_of_failure(tmp_path, content, expected_message):
    (tmp_path / "scan.json").write_bytes(content)
    with pytest.raises(SrzooError, match=expected_message):
        sidecars.read_sidecar(tmp_path / "scan.nii")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        PARTICIPANTS,
        PARTICIPANTS.replace("\n", "\r\n") + "\r\n\t\t\r\n",
        PARTICIPANTS.replace("\n", "\r"),
        PARTICIPANTS.replace("\t", ","),
        "age\tparticipant_id\tsex\n31.5\tsub-01\tF\nn/a\tsub-02\tM\n",
        PARTICIPANTS.replace("\t", ";").replace(".", ",").replace("n/a", ""),
        PARTICIPANTS.replace("age\tsex", "Age\tSEX ").replace("participant_id", "Participant_ID"),
        PARTICIPANTS.replace("\n", "\t\n"),
        '"participant_id","name","age","sex"\n"sub-01","Doe, J",31.5,"F"\n"sub-02","X",,"M"',
    ],
)
def test_build_table_gives_result_of_clean_file(tmp_path, text, encoding):
    (path := tmp_path / "participants.tsv").write_bytes(text.encode(encoding))
    assert bids.build_table(path)[0].decode() == PARTICIPANTS


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"Our study\n" + PARTICIPANTS.encode(), "no column participant_id"),
        (PARTICIPANTS.encode() + b"Total\t31.5\t\n", "'Total', and not sub-LABEL"),
        (b"participant_id age\nsub-01 31\n", "separated by tabs"),
        (b"participant_id,age\nsub-01,31,5\n", "3 cells in line 2"),
        (b"participant_id;age\nsub-01;1,234\n", "decimals or thousands"),
        ("participant_id\tgroup\nsub-01\tgeübt\n".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_build_table_names_cause_of_failure(tmp_path, content, expected_message):
    (path := tmp_path / "participants.tsv").write_bytes(content)
    with pytest.raises(SrzooError, match=expected_message):
        bids.build_table(path)


def test_build_table_normalises_events_and_keeps_own_columns(tmp_path):
    (path := tmp_path / "task-a_Events.TSV").write_text("Onset;Duration;Cue\n0,5;1;a,b\n", "utf-16")
    assert bids.build_table(path)[0] == b"onset\tduration\tCue\n0.5\t1\ta,b\n"
    assert bids.get_table_name(path, has_renamed_images=True) == "task-a_events.tsv"


@pytest.mark.parametrize("slice_times", [[0, 0.1, 0.2], [0.2, 0, 0.1], [0, 0.15, 0]])
def test_derive_fields_replaces_slice_timing_by_frame_duration(slice_times):
    fields = {"VolumeTiming": [0, 5], "SliceTiming": slice_times}
    expected = {"VolumeTiming": [0, 5], "FrameAcquisitionDuration": 0.3}
    assert sidecars.derive_fields(fields, STACK, STACK.with_voxel_size(1), 2) == expected
    assert sidecars.derive_realigned_fields(fields) == expected


def test_derive_fields_resamples_slice_timing_that_asl_requires():
    fields = {"MRAcquisitionType": "2D", "SliceTiming": [0, 1, 2], "SliceEncodingDirection": "k-"}
    derived = sidecars.derive_fields(fields, STACK, STACK.resize_axis(2, 2), 2, "sub-01_asl")
    assert derived["SliceTiming"] == [2, 2, 1, 1, 0, 0]
    assert derived["SliceEncodingDirection"] == "k"


@pytest.mark.parametrize(
    ("affine", "expected"),
    [
        (np.diag([-2, 2, 2, 1]), [0.36, 0.48, 0.8]),  # FSL's table is the same for RAS and LAS.
        (np.diag([-1, -1, 1, 1]), [-0.36, -0.48, 0.8]),
        (np.diag([1, -1, 1, 1]), [-0.36, -0.48, 0.8]),
        (RigidTransform((0, 0, 90)).matrix, [-0.48, 0.36, 0.8]),
    ],
)
@pytest.mark.parametrize("text", ["0.36\n0.48\n0.8\n", "\ufeff0.36,0.48,0.8\r\n\r\n"])
def test_rotate_gradients_follows_fsl_convention(tmp_path, affine, expected, text):
    (path := tmp_path / "dwi.bvec").write_text(text)
    content = gradients.rotate_gradients(path, 1, STACK, Grid((8, 8, 8), affine))
    np.testing.assert_allclose(np.array(content.split(), float), expected, atol=1e-7)
