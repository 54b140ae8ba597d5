import pytest
import torch
from clock import Clock
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _time_briefly(monkeypatch):
    monkeypatch.setattr("secateur.export.timing._MAX_ROUNDS", 1)  # no assertion depends on real time


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECATEUR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def simulated_clock(monkeypatch, tmp_path):
    clock = Clock()
    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("secateur.targets.pytorch.prepare_eager_call", clock.prepare_call)
    monkeypatch.setattr("secateur.cost.workload.measure_interleaved", clock.measure_interleaved)
    return clock
