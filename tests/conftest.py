import signal

import pytest

pytest.register_assert_rewrite("support")
# A shell's background job starts with Ctrl-C ignored, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves Qwen3.5-MoE out of the quick tests of every family, which have both of its halves."""
    for item in items:
        if "qwen3_5_moe" in item.name and item.path.name != "test_experts.py":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """Keeps fixtures that outlive one test out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANE_TRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_root(tmp_path_factory, monkeypatch):
    """Gives each test an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ANE_TRAIN_CACHE", str(folder))
    return folder


@pytest.fixture
def ane_double(tmp_path_factory):
    """Makes this machine a Mac whose framework is the double; see support/double.py."""
    from support.double import installed

    with installed(tmp_path_factory.mktemp("mac")) as double:
        yield double


@pytest.fixture
def small_blocks(monkeypatch):
    """Rows of over 64 tokens, and caches of over 128, then attend in blocks as long ones do."""
    monkeypatch.setattr("ane_train.kernels.spec.BLOCK", 32)


@pytest.fixture
def exact_arithmetic(monkeypatch):
    """Every emulator that is opened has its chip's accumulator and function tables."""
    from ane_train.device import Emulator

    monkeypatch.setattr("ane_train.device.Emulator", lambda chip, exact: Emulator(chip, exact=True))


def pytest_unconfigure(config):
    """Ends the output with what was skipped for want of system packages, and how to get those."""
    from support.toolchain import left_out_line

    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        skipped = [(report.nodeid, str(report.longrepr)) for report in reporter.stats.get("skipped", ())]
        if line := left_out_line(skipped):
            reporter.write_line(line)
