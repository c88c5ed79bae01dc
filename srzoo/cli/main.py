"""The `srzoo` command."""

import atexit
import gc
import io
import logging
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Sequence

from srzoo.cache import get_cache_directory
from srzoo.errors import SrzooError, require_choice

COMMANDS = {
    "train": ("training:run_train", "Train a model, or resume a run"),
    "eval": ("training:run_eval", "Score checkpoints and the baselines"),
    "upscale": ("batch:run_upscale", "Make thick slices thin, or enlarge within them"),
    "degrade": ("batch:run_degrade", "Write low-resolution inputs for other tools"),
    "convert": ("conversion:run_convert", "Convert PyTorch weights to a weights file"),
    "list": ("listing:run_list", "Show the architectures and pretrained models"),
}
"""Each command's function in `srzoo.cli`, and its summary.

Only the selected command is imported. tyro's subcommands would import the settings of all of them,
which takes 0.45 s of CPU time, where those of `srzoo list` take 0.18 s.
"""


def _configure_process(command: str) -> None:
    """Set the process-wide options that a library must not set. Call this before importing JAX."""
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(get_cache_directory() / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # XLA would cache its autotuning there too, and abort compilation if it could not write.
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    if command != "train":  # JAX would reserve most of a GPU, on which a run may be training.
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.update({name: defaults[name] for name in defaults.keys() - os.environ.keys()})
    # Garbage collection over the libraries' objects slows both import and exit.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name need not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM unwinds the stack as Ctrl-C does, so that no partial file remains.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def run_command(command: str, argv: Sequence[str], program: str) -> int:
    """Run `command` with `argv`, after any `--plugin` files, and return the exit status.

    `program` is its name in usage messages. A `SrzooError` or a failed allocation is printed
    without a traceback.
    """
    _configure_process(command)
    try:
        require_choice("command", command, COMMANDS)
        from srzoo.cli.flags import extract_paths  # Imports tyro, which `srzoo --help` can skip.

        plugin_paths, argv = extract_paths("plugin", argv, program)
        for path in plugin_paths:
            if not path.is_file():
                raise SrzooError(f"--plugin {path}: there is no such file.")
            runpy.run_path(str(path), run_name=path.stem)
        pkgutil.resolve_name(f"srzoo.cli.{COMMANDS[command][0]}")(argv, program)
    except SrzooError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        from srzoo.runtime.memory import describe_memory_error  # Imports psutil.

        if (message := describe_memory_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names (by default `sys.argv[1:]`), and return the exit status."""
    command, *command_argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command not in ("-h", "--help"):
        return run_command(command, command_argv, f"srzoo {command}")
    print(
        "Super-resolution of MR images.\n\nusage: srzoo COMMAND [--help]\n",
        *(f"  {name:9}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nEvery command takes --plugin FILE.py, to register models, losses or degradations.",
        sep="\n",
    )
    return 0
