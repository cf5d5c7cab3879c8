// What the binding asks of PyTorch. It goes through Python callables, so that nothing links to libtorch.
#pragma once

#include <Python.h>

#include "object.hpp"
#include "warpfit/execution.hpp"
#include "warpfit/tensor.hpp"

namespace warpfit::python {

/// Keeps the callables that `_native.pyi` lists, for good.
Object use_pytorch(PyObject* empty, PyObject* empty_on_current_gpu, PyObject* types, PyObject* current_gpu,
                   PyObject* current_stream, PyObject* cpu_threads);

/// A contiguous tensor with the shape and type of `wanted`, on its device, which is that of the tensor `like`.
Object new_tensor(PyObject* like, const Tensor& wanted);

/// With PyTorch's current stream, or its number of threads, and no workspace.
Execution current_execution(Device device);

}  // namespace warpfit::python
