"""The pytest plugin that sorts the tests into tiers, and keeps a run from hanging or hiding a skip.

`--quick` leaves out the tests that are marked `engine` or `slow`. Most get their marker here, from
their module or their fixtures; any test may also carry one itself.
"""

import os
import signal

import pytest

# Paths are under tests/. These need llama-cpp-python or a real server, some as they are imported.
ENGINE_MODULES = (
    "engine/*",
    "*/test_real_*.py",
    "backends/remote/test_real_*.py",
    "backends/test_embedded.py",
    "models/test_convert.py",
    "models/test_pull.py",
    "serve/test_engine.py",
    "serve/test_load.py",
    "test_first_use.py",
)
# Elsewhere, a test that needs either takes one of these models.
MODEL_FIXTURES = {"smollm2", "dense", "hybrid", "headed", "sliding"}
# Most tests of these start the command or the whole app, which takes a second or more.
SLOW_MODULES = (
    "backends/remote/test_keys.py",
    "chat/test_documents.py",
    "chat/test_erasing.py",
    "chat/test_nothing_lost.py",
    "cli/test_ask.py",
    "cli/test_ask_scripts.py",
    "cli/test_doctor.py",
    "cli/test_early_exit.py",
    "cli/test_housekeeping.py",
    "cli/test_options.py",
    "cli/test_template.py",
    "generate/test_leanings.py",
    "lab/test_budgets.py",
    "lab/test_experiments.py",
    "lab/test_lock_in.py",
    "lab/test_running.py",
    "lab/test_runaways.py",
    "lab/test_tune.py",
    "prompt/test_sandbox.py",
    "serve/test_apis.py",
    "serve/test_guard.py",
    "serve/test_isolation.py",
    "serve/test_repairs.py",
    "serve/test_requests.py",
    "serve/test_schemas.py",
    "serve/test_streamed_calls.py",
    "store/test_migration.py",
    "store/test_transfer.py",
    "test_installed.py",
    "tools/test_loop.py",
    "tui/test_[!r]*.py",
    "tui/test_random_use.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the engine and slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "engine: needs llama-cpp-python, a model or a real server")
    config.addinivalue_line("markers", "slow: takes about a second or more")
    if config.option.quick:  # A test that lacks its marker must fail, and not build the engine.
        os.environ["PIP_NO_INDEX"] = "1"
    # A shell ignores these in a background job, as nohup does, and children would inherit that.
    # A handler ignores them just as well, and a child starts without it.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _is_among(path, patterns):
    return any(path.match(f"tests/{pattern}") for pattern in patterns)


def pytest_ignore_collect(collection_path, config):
    left_out = _is_among(collection_path, ENGINE_MODULES + SLOW_MODULES)
    return True if config.option.quick and left_out else None


def _takes_a_model(test):
    """As a fixture, or by a name that it looks up itself."""
    values = test.callspec.params.values() if hasattr(test, "callspec") else ()
    names = {*test.fixturenames, *(value for value in values if isinstance(value, str))}
    return bool(names & MODEL_FIXTURES)


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the markers.
def pytest_collection_modifyitems(config, items):
    for test in items:
        if _is_among(test.path, ENGINE_MODULES) or _takes_a_model(test):
            test.add_marker("engine")
        if _is_among(test.path, SLOW_MODULES):
            test.add_marker("slow")
    if config.option.quick:
        quick, chosen = "not engine and not slow", config.option.markexpr
        config.option.markexpr = f"{quick} and ({chosen})" if chosen else quick


def _without_hidden_skip(report, config):
    """In CI, a test must not skip for want of ../shared while that folder is there."""
    if report.skipped and os.environ.get("CI") and (config.rootpath.parent / "shared").is_dir():
        reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else ""
        if "shared" in reason or "empty parameter set" in reason:
            report.outcome, report.longrepr = "failed", f"../shared is there, yet: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _without_hidden_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_hidden_skip((yield), collector.config)
