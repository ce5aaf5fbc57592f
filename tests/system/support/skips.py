"""A pytest plugin that turns every skip into a failure if DCPD_TEST_FORBID_SKIPS is set.

CI sets the variable, because a machine that lacks something would otherwise pass untested."""

import os

import pytest

FORBIDDEN = bool(os.environ.get("DCPD_TEST_FORBID_SKIPS"))


def _fail_if_skipped(report):
    # pytest reports an expected failure as a skip too, but that test has run.
    if FORBIDDEN and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"DCPD_TEST_FORBID_SKIPS forbids this skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
