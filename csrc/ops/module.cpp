// The Python module. Loading it registers the operators; its own functions describe the build, but for one
// loop that qk.fuse needs.
//
// Py_RETURN_NONE and its kin are avoided: the 3.12 headers leave out a reference that 3.10 and 3.11 need.
#include <Python.h>

#include <stdexcept>

#include "cpu/runtime/backend.h"
#include "cuda/backend.h"

#ifndef QK_CUDA_ARCHS
#define QK_CUDA_ARCHS ""
#endif

namespace {

template <class Function>
PyObject* guarded(Function function) {
  try {
    return function();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
}

PyObject* cpu_isa(PyObject*, PyObject*) {
  return guarded([] { return PyUnicode_FromString(qk::cpu::isa()); });
}

PyObject* cpu_isas(PyObject*, PyObject*) { return PyUnicode_FromString(qk::cpu::supported_isas().c_str()); }

PyObject* set_cpu_isa(PyObject*, PyObject* args) {
  const char* name = nullptr;
  if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
  return guarded([name] {
    qk::cpu::set_isa(name);
    return Py_NewRef(Py_None);
  });
}

PyObject* cuda_archs(PyObject*, PyObject*) { return PyUnicode_FromString(QK_CUDA_ARCHS); }

PyObject* has_cutlass(PyObject*, PyObject*) {
#ifdef QK_WITH_CUTLASS
  return PyBool_FromLong(1);
#else
  return PyBool_FromLong(0);
#endif
}

// The dicts have usually left the cache. This loop lets their misses overlap, and touches no value.
PyObject* dicts_hold(PyObject*, PyObject* args) {
  constexpr Py_ssize_t kAhead = 16;
  PyObject *dicts, *keys, *values;
  if (!PyArg_ParseTuple(args, "O!O!O!", &PyList_Type, &dicts, &PyList_Type, &keys, &PyList_Type, &values))
    return nullptr;
  for (Py_ssize_t i = 0; i < PyList_Size(dicts); ++i) {
    if (i + kAhead < PyList_Size(dicts)) __builtin_prefetch(PyList_GetItem(dicts, i + kAhead));
    PyObject *const key = PyList_GetItem(keys, i), *const value = PyList_GetItem(values, i);
    if (!key || !value) return nullptr;
    PyObject* const found = PyDict_GetItem(PyList_GetItem(dicts, i), key);
    if ((found ? found : Py_None) != value) return PyBool_FromLong(0);
  }
  return PyBool_FromLong(1);
}

PyObject* checked_kernels(PyObject*, PyObject*) {
#ifdef QK_WITH_CUDA
  return PyUnicode_FromString(qk::cuda::checked_kernels().c_str());
#else
  return PyUnicode_FromString("");
#endif
}

PyMethodDef methods[] = {
    {"cpu_isa", cpu_isa, METH_NOARGS, "The instruction set that the CPU kernels use."},
    {"cpu_isas", cpu_isas, METH_NOARGS, "The instruction sets that this processor can run, comma-separated."},
    {"set_cpu_isa", set_cpu_isa, METH_VARARGS, "Switches the CPU kernels to one of cpu_isas()."},
    {"cuda_archs", cuda_archs, METH_NOARGS, "The CUDA architectures built in, comma-separated."},
    {"has_cutlass", has_cutlass, METH_NOARGS, "Whether the CUTLASS kernels are built in."},
    {"checked_kernels", checked_kernels, METH_NOARGS, "The CUDA kernels checked so far, one a line."},
    {"dicts_hold", dicts_hold, METH_VARARGS, "Whether each dicts[i].get(keys[i]) is values[i]."},
    {},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "qkernels._C", "The compiled kernels of qkernels.", -1,
                       methods};

}  // namespace

// The JIT build gives the module another name.
#define QK_JOIN(a, b) a##b
#define QK_INIT_FUNCTION(name) QK_JOIN(PyInit_, name)

PyMODINIT_FUNC QK_INIT_FUNCTION(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
