import gc
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import is_hypothesis_test, settings
from hypothesis import seed as set_hypothesis_seed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# MARGLIK_TEST_SEED=N reruns the tests with other random numbers, to show whether a test passes only
# for its own seed. It does not reach subprocesses or scipy's `random_state=INTEGER`.
SEED_OVERRIDE = os.environ.get("MARGLIK_TEST_SEED")
create_generator = np.random.default_rng


def create_reseeded_generator(seed=None):
    """Mix the override into an integer seed. Equal seeds stay equal, and distinct ones distinct."""
    if isinstance(seed, int | np.integer):
        seed = np.random.SeedSequence(seed, spawn_key=(2**32 - 1, int(SEED_OVERRIDE)))
    return create_generator(seed)


def pytest_configure(config):
    # At the default threshold, garbage collection takes a tenth of the tests' CPU time.
    gc.set_threshold(50_000)
    config.addinivalue_line("markers", "fixed_seed: MARGLIK_TEST_SEED does not apply to this test")
    if SEED_OVERRIDE:
        # A run's integer `rng` reaches this function too, so one patch covers data and methods.
        np.random.default_rng = create_reseeded_generator


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    slow_tests = set(Path(__file__).with_name("slow_tests.txt").read_text().splitlines())
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if {name, name.partition("[")[0]} & slow_tests:
            item.add_marker("slow")
        if SEED_OVERRIDE and is_hypothesis_test(function := getattr(item, "function", None)):
            set_hypothesis_seed(int(SEED_OVERRIDE))(function)


@pytest.fixture(autouse=True)
def restore_fixed_seeds(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("fixed_seed"):
            patch.setattr(np.random, "default_rng", create_generator)
        yield


@pytest.fixture(scope="session")
def reference_dir():
    """The directory of published problems, which lies beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not directory.is_dir():
        pytest.skip("the published reference data are not beside this checkout")
    return directory


@pytest.fixture
def file_size_limit():
    """A context manager in which writes beyond `size` bytes fail, as on a full disk."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit_file_size(size):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    return limit_file_size
