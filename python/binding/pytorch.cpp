#include "pytorch.hpp"

#include <algorithm>
#include <cstdint>

#include "arguments.hpp"

namespace warpfit::python {
namespace {

struct PyTorch {
  PyObject* empty;
  PyObject* empty_on_current_gpu;
  PyObject* types;
  PyObject* current_gpu;
  PyObject* current_stream;
  PyObject* cpu_threads;
};

PyTorch pytorch{};  // Set once, on import.

template <typename... Objects>
Object call(PyObject* function, Objects... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

}  // namespace

Object use_pytorch(PyObject* empty, PyObject* empty_on_current_gpu, PyObject* types, PyObject* current_gpu,
                   PyObject* current_stream, PyObject* cpu_threads) {
  pytorch = {Py_NewRef(empty),       Py_NewRef(empty_on_current_gpu), Py_NewRef(types),
             Py_NewRef(current_gpu), Py_NewRef(current_stream),       Py_NewRef(cpu_threads)};
  return none();
}

Object new_tensor(PyObject* like, const Tensor& wanted) {
  PyObject* type = PyTuple_GetItem(pytorch.types, static_cast<Py_ssize_t>(wanted.type));
  if (type == nullptr) throw PythonError();
  const Object shape = own(PyTuple_New(wanted.rank));
  const Object strides = own(PyTuple_New(wanted.rank));
  std::uint64_t step = 1;  // It may wrap, and PyTorch then refuses the shape.
  for (int dimension = wanted.rank - 1; dimension >= 0; --dimension) {
    const std::int64_t size = wanted.shape.at(dimension);
    PyTuple_SetItem(shape.get(), dimension, to_python(size).release());
    PyTuple_SetItem(strides.get(), dimension, to_python(step).release());
    step *= std::max<std::int64_t>(size, 1);
  }
  const bool is_current = wanted.device.kind == Device::Kind::cuda && pytorch.empty_on_current_gpu != Py_None &&
                          to_int(call(pytorch.current_gpu).get()) == wanted.device.index;
  return is_current ? call(pytorch.empty_on_current_gpu, shape.get(), strides.get(), type)
                    : call(pytorch.empty, like, shape.get(), type);
}

Execution current_execution(Device device) {
  if (device.kind == Device::Kind::cpu) return {.cpu_threads = to_int(call(pytorch.cpu_threads).get())};
  return {.stream = to_address(call(pytorch.current_stream, to_python(device.index).get()).get())};
}

}  // namespace warpfit::python
