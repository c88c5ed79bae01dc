from pathlib import Path

import pytest

from srzoo.cli.flags import extract_paths


@pytest.mark.parametrize(
    ("argv", "expected_paths", "expected_argv"),
    [
        ("--plugin a.py in out --plugin=b.py", ["a.py", "b.py"], "in out"),
        (
            "--voxel_size=1 --steps -3 --help --plug x",
            [],
            "--voxel_size=1 --steps -3 --help --plug x",
        ),
        ("--plugin a.py -- --plugin -b.nii", ["a.py"], "-- --plugin -b.nii"),
    ],
)
def test_extract_paths_leaves_other_arguments_unchanged(argv, expected_paths, expected_argv):
    paths, other_argv = extract_paths("plugin", argv.split(), "srzoo")
    assert paths == tuple(map(Path, expected_paths))
    assert other_argv == expected_argv.split()


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["upscal"], "Unknown command 'upscal'. Did you mean upscale?"),
        (["list", "--plugin", "missing.py"], "--plugin missing.py: there is no such file"),
    ],
)
def test_main_rejects_unknown_command_and_missing_plugin(run_command, argv, expected_message):
    status, output = run_command(*argv)
    assert status == 1
    assert expected_message in output
