import tomllib
from pathlib import Path

import pytest

import srzoo
from reliability.run_comparison import find_run_differences
from srzoo.training.settings_file import read_settings, write_settings


def test_settings_file_repeats_run(run_command, run_directory, tmp_path):
    settings_path = run_directory / "settings.toml"
    status, output = run_command("train", settings=settings_path, workdir=tmp_path)
    assert status == 0, output
    assert not find_run_differences(run_directory, tmp_path)
    assert (tmp_path / "settings.toml").read_text() == settings_path.read_text()


@pytest.mark.parametrize("interface", ["command", "python"])
def test_settings_file_is_overridden_by_flags(run_command, run_directory, tmp_path, interface):
    flags = {"settings": run_directory / "settings.toml", "workdir": tmp_path, "split_seed": 5}
    run_command("train", **flags) if interface == "command" else srzoo.train(**flags)
    original, actual = (
        tomllib.loads((workdir / "settings.toml").read_text())
        for workdir in (run_directory, tmp_path)
    )
    assert actual == original | {"split_seed": 5}


def test_write_settings_round_trips_and_omits_unset_values(tmp_path):
    values = {"data": ('a "b"\\é', "c"), "vgg": Path("x/y"), "rate": 1e-9, "skip": True, "seed": 0}
    write_settings(tmp_path, values | {"init": None, "data_weights": ()})
    expected = values | {"data": ['a "b"\\é', "c"], "vgg": "x/y"}
    assert read_settings(tmp_path / "settings.toml") == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("stepz = 3", "Did you mean --steps"),
        ("steps = -3", "--steps must be a positive count"),
        ("steps: 3", "Cannot read --settings"),
        ("[model]\nblocks = 1", "is a table"),
        ("plugin = 'code.py'", "Unknown flag '--plugin'"),
    ],
)
def test_train_reports_invalid_settings_file(run_command, tmp_path, text, expected_message):
    (path := tmp_path / "invalid.toml").write_text(text)
    status, output = run_command("train", settings=path, workdir=tmp_path / "run")
    assert status == 1, output
    assert expected_message in output


SETTINGS_TEXT = 'data = ["Müller", "synthetic"]\nsteps = 3\n'


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_read_settings_accepts_byte_order_mark_and_any_line_ending(tmp_path, encoding, line_ending):
    text = "\N{BYTE ORDER MARK}" + SETTINGS_TEXT.replace("\n", line_ending)
    (path := tmp_path / "settings.toml").write_bytes(text.encode(encoding))
    assert read_settings(path) == tomllib.loads(SETTINGS_TEXT)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (SETTINGS_TEXT.encode("cp1252"), "Save it as UTF-8"),
        (rb'data = "C:\Users\scans"', "Write a Windows path with /"),
        ("data = “scans”".encode(), "typographic quotes"),
    ],
)
def test_read_settings_names_cause_of_unreadable_text(tmp_path, content, expected_message):
    (path := tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        read_settings(path)
