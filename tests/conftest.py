import os

# Read when torch loads. Tests run more threads than there are cores, and spinning ones would starve the rest.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

# The backend fixture is the same for every example of a test, so hypothesis need not reset it.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


# Last, so that the backends run one after another on each case, and share its cached inputs.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        from qkernels import _C

        backends = _C.cpu_isas().split(",") + ["cuda"] * torch.cuda.is_available()
        metafunc.parametrize("device", backends, indirect=True)


@pytest.fixture
def device(request):
    """Runs a test on each instruction set of this CPU, as "cpu", and on "cuda" where there is a GPU."""
    from qkernels import _C

    if request.param == "cuda":
        yield "cuda"
        return
    before = _C.cpu_isa()
    _C.set_cpu_isa(request.param)
    yield "cpu"
    _C.set_cpu_isa(before)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
