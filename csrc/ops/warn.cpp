#include "ops/warn.h"

#include <Python.h>

#include <stdexcept>

namespace qk::ops {

void warn_in_python(const std::string& message) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0;
  if (raised) PyErr_Clear();
  PyGILState_Release(state);
  if (raised) throw std::runtime_error(message);
}

}  // namespace qk::ops
