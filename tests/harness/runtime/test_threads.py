"""The thread count follows the idle core count, and does not change the features."""

import threading
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import ViTConfig, ViTModel

import harness
from harness.runtime import threads
from harness.runtime.threads import IdleCoreMonitor, run_in_thread_pool, set_thread_count
from tests.support import models


class FakeMachine:
    """Eight cores, of which the process may use the first four. The counters are those that psutil documents."""

    def __init__(self, monkeypatch):
        self.wall_seconds, self.process_seconds, self.busy_seconds = 0.0, 0.0, [0.0] * 8
        fake_time = SimpleNamespace(perf_counter=lambda: self.wall_seconds, process_time=lambda: self.process_seconds)
        monkeypatch.setattr(threads, "time", fake_time)
        monkeypatch.setattr(
            psutil,
            "cpu_times",
            lambda percpu: [SimpleNamespace(user=seconds, system=0) for seconds in self.busy_seconds],
        )
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3], raising=False)

    def simulate_second(self, process_load, core_loads):
        self.wall_seconds, self.process_seconds = self.wall_seconds + 1, self.process_seconds + process_load
        self.busy_seconds = [seconds + load for seconds, load in zip(self.busy_seconds, core_loads, strict=True)]


def test_thread_count_drops_under_external_load_and_recovers(monkeypatch):
    machine, monitor = FakeMachine(monkeypatch), IdleCoreMonitor()
    with set_thread_count(4):
        for process_load, core_loads, expected_count in [
            (3.9, [1] * 8, 4),  # cores outside the affinity mask are ignored
            (3.2, [1] * 8, 3),
            (0.5, [1] * 8, 2),  # at least half of the threads remain
            (1, [1, 0.1, 0, 0, 1, 1, 1, 1], 4),
            (4, [0] * 8, 4),  # a sandbox whose CPU counters stay at zero
        ]:
            machine.simulate_second(process_load, core_loads)
            with monitor.use_idle_cores():
                assert torch.get_num_threads() == expected_count
            assert torch.get_num_threads() == 4


def test_features_do_not_depend_on_the_thread_count():
    config = ViTConfig(hidden_size=192, num_hidden_layers=2, num_attention_heads=3, intermediate_size=768)
    backbone, feature_maps = harness.load_backbone(ViTModel(config), mean=models.MEAN, std=models.STD), []
    backbone._core_monitor = SimpleNamespace(use_idle_cores=lambda: set_thread_count(thread_count))
    for thread_count in (1, 2, 3):  # noqa: B007 (the lambda reads it)
        feature_maps.append(backbone.features(models.create_image(640, 427)))
    assert torch.equal(feature_maps[0], feature_maps[1]) and torch.equal(feature_maps[0], feature_maps[2])


def test_thread_pool_runs_single_threaded_tasks_concurrently_and_preserves_order():
    barrier = threading.Barrier(2, timeout=60)

    def run_task(index):
        barrier.wait()
        return index, torch.get_num_threads()

    with set_thread_count(2):
        assert list(run_in_thread_pool((partial(run_task, index) for index in range(6)), 6)) == [
            (index, 1) for index in range(6)
        ]
        with pytest.raises(ZeroDivisionError):
            list(run_in_thread_pool([lambda: 1 / 0] * 2, 2))
        assert torch.get_num_threads() == 2
