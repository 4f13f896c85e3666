"""The warning of a kernel that is switched off. Only a GPU reaches it, so its source is built by itself."""

import ctypes
import subprocess
import sysconfig
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from .support import ROOT

CALLER = """
#include "ops/warn.cpp"
extern "C" bool throws(const char* message) try {
  qk::ops::warn_in_python(message);
  return false;
} catch (const std::runtime_error& error) {
  return std::string(message) == error.what();
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("warn") / "warn.so"
    includes = [f"-I{ROOT / 'csrc'}", f"-I{sysconfig.get_path('include')}"]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *includes, "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=CALLER, text=True, check=True)
    return str(path)


@pytest.fixture(params=[ctypes.CDLL, ctypes.PyDLL], ids=["without the GIL", "with the GIL"])
def throws(request, library):
    function = request.param(library).throws
    function.restype = ctypes.c_bool
    return function


def test_it_is_one_python_warning_from_any_thread(throws):
    with pytest.warns(RuntimeWarning) as seen, ThreadPoolExecutor(1) as pool:
        assert not throws(b"here")
        assert not pool.submit(throws, b"there").result()
    assert [str(warning.message) for warning in seen] == ["here", "there"]


def test_a_filter_can_make_it_an_error(throws):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert throws(b"switched off")
