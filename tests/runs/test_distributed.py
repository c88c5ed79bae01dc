"""Multi-host training, with real processes and simulated devices that connect over loopback."""

import os
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

from reliability.run_comparison import find_run_differences, get_last_logged_step, start_script
from srzoo.runs.checkpoints import Checkpoints
from srzoo.runs.logs import read_metrics

pytestmark = pytest.mark.slow

STEP_COUNT = 300


@pytest.fixture(scope="module")
def launch_run(minimal_train_options, scan_directory):
    """Starts one process for each of `device_counts`. Only the last gets `last_process_flags`."""
    processes = []

    def start_processes(workdir, *device_counts, last_process_flags=None):
        flags = minimal_train_options | {"data": scan_directory, "workdir": workdir}
        flags |= {"steps": STEP_COUNT, "log_every": 1, "validate_every": 100}
        flags |= {"checkpoint_every": 25, "pool_gb": 3e-5}
        if len(device_counts) > 1:
            with socket.create_server(("127.0.0.1", 0)) as server:
                address = f"127.0.0.1:{server.getsockname()[1]}"
            flags |= {"coordinator": address, "processes": len(device_counts)}
        for process_id, device_count in enumerate(device_counts):
            flags["process_id"] = process_id
            if process_id == len(device_counts) - 1:
                flags |= last_process_flags or {}
            argv = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
            env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(start_script("train.py", argv, env=env, **streams))
        return processes[-len(device_counts) :]

    yield start_processes
    for process in processes:
        process.kill()


def wait_for_exit(processes, expected_status=0):
    """Return the output of each of `processes`, which must exit with `expected_status`."""
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    statuses = [process.returncode for process in processes]
    assert statuses == len(processes) * [expected_status], outputs
    return outputs


def wait_for_step(step, workdir, processes):
    while get_last_logged_step(workdir) < step:
        assert all(process.poll() is None for process in processes), wait_for_exit(processes)
        time.sleep(0.01)


def read_losses(workdir):
    return [row["loss"] for row in read_metrics(workdir) if "loss" in row]


@pytest.fixture(scope="module")
def single_device_run(launch_run, tmp_path_factory):
    wait_for_exit(launch_run(workdir := tmp_path_factory.mktemp("one"), 1))
    return workdir


@pytest.fixture(scope="module")
def two_host_run(launch_run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("two")
    primary_output, secondary_output = wait_for_exit(launch_run(workdir, 1, 1))
    assert "on 2 CPU devices" in primary_output
    assert "Training" not in secondary_output
    return workdir


def test_train_on_two_hosts_matches_single_device(single_device_run, two_host_run):
    actual, expected = read_losses(two_host_run), read_losses(single_device_run)
    np.testing.assert_allclose(actual[:10], expected[:10], rtol=1e-5)


def test_train_resumes_after_one_process_is_killed_or_signalled(launch_run, two_host_run, tmp_path):
    wait_for_step(40, tmp_path, processes := launch_run(tmp_path, 1, 1))
    processes[1].kill()
    assert "restart all processes" in wait_for_exit(processes[:1], expected_status=1)[0]

    step = get_last_logged_step(tmp_path) + 40
    wait_for_step(step, tmp_path, processes := launch_run(tmp_path, 1, 1))
    processes[1].send_signal(signal.SIGTERM)
    wait_for_exit(processes, expected_status=130)
    assert Checkpoints(tmp_path).steps[-1] == get_last_logged_step(tmp_path) < STEP_COUNT

    wait_for_exit(launch_run(tmp_path, 1, 1))
    assert not find_run_differences(two_host_run, tmp_path)


def test_train_resumes_with_other_device_and_host_counts(launch_run, single_device_run, tmp_path):
    for device_counts in [(2, 2), (4,)]:
        step = get_last_logged_step(tmp_path) + 10
        wait_for_step(step, tmp_path, processes := launch_run(tmp_path, *device_counts))
        processes[0].send_signal(signal.SIGTERM)
        assert "on 4 CPU devices" in wait_for_exit(processes, expected_status=130)[0]
    wait_for_exit(launch_run(tmp_path, 1))
    actual, expected = read_losses(tmp_path), read_losses(single_device_run)
    np.testing.assert_allclose(actual[:40], expected[:40], rtol=1e-5)
    np.testing.assert_allclose(actual, expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [({"seed": 1}, "another --seed"), ({"data": "no/such"}, "no such file or directory")],
)
def test_train_reports_error_of_one_host_on_all(launch_run, tmp_path, flags, expected_message):
    processes = launch_run(tmp_path, 1, 1, last_process_flags=flags)
    for output in wait_for_exit(processes, expected_status=1):
        assert expected_message in output
    assert not list(tmp_path.iterdir())
