from tensorboardX import SummaryWriter

from srzoo.runs.events import MetricWriter, read_events
from srzoo.runs.logs import read_metrics


def test_metric_writer_sync_writes_both_logs_without_close(tmp_path):
    writer = MetricWriter(tmp_path, 0, False, "spline")
    writer.write_scalars(3, loss=0.5)
    writer.sync()
    (path,) = tmp_path.glob("tensorboard/*")
    *_, (event, end_offset) = read_events(path)
    assert event.step == 3
    assert event.summary.value[0].simple_value == 0.5
    assert end_offset == path.stat().st_size
    assert read_metrics(tmp_path) == [{"step": 3, "loss": 0.5}]
    writer.close()


def test_read_events_stops_at_last_complete_event(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for step in (1, 2, 3):
            writer.add_scalar("loss", 0.5, step)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [event.step for event, _ in read_events(path) if event.summary.value] == [1, 2]
