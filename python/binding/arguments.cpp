#include "arguments.hpp"

#include <cstddef>
#include <limits>
#include <utility>

#include "core/checker.hpp"
#include "exchange.hpp"
#include "pytorch.hpp"

namespace warpfit::python {
namespace {

Py_ssize_t size_of(PyObject* tuple, std::string_view name) {
  if (!PyTuple_Check(tuple)) {
    PyErr_SetString(PyExc_TypeError, core::concat(name, ": expected a tuple").c_str());
    throw PythonError();
  }
  return PyTuple_Size(tuple);
}

}  // namespace

std::int64_t to_integer(PyObject* object) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow > 0) return std::numeric_limits<std::int64_t>::max();
  if (overflow < 0) return std::numeric_limits<std::int64_t>::min();
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

int to_int(PyObject* object) {
  const std::int64_t value = to_integer(object);
  if (!std::in_range<int>(value)) core::fail(Error::Kind::invalid_argument, value, " does not fit in 32 bits");
  return static_cast<int>(value);
}

double to_real(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1.0 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

void* to_address(PyObject* object) {
  void* address = PyLong_AsVoidPtr(object);
  if (address == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  return address;
}

std::string_view to_string(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<std::size_t>(size)};
}

std::string to_path_text(PyObject* object) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(object, static_cast<void*>(&bytes)) == 0) throw PythonError();
  return PyBytes_AsString(own(bytes).get());
}

namespace {

Tensor read_view(PyObject* view, std::string_view name) {
  constexpr auto invalid = Error::Kind::invalid_argument;
  if (size_of(view, name) != 5) core::fail(invalid, name, " must be (address, type, device, shape, strides)");
  const int type = to_int(PyTuple_GetItem(view, 1));
  const int device = to_int(PyTuple_GetItem(view, 2));
  PyObject* shape = PyTuple_GetItem(view, 3);
  PyObject* strides = PyTuple_GetItem(view, 4);
  const Py_ssize_t rank = size_of(shape, name);
  if (type < 0 || type > static_cast<int>(DataType::int16))
    core::fail(invalid, name, " has the unknown type code ", type);
  if (rank > Tensor::max_rank) core::fail(invalid, name, " has ", rank, " dimensions; no operation takes so many");
  if (size_of(strides, name) != rank) core::fail(invalid, name, " must have a stride for each dimension");

  Tensor tensor{.data = to_address(PyTuple_GetItem(view, 0)),
                .type = static_cast<DataType>(type),
                .device = device == -1 ? Device::cpu() : Device::cuda(device),
                .rank = static_cast<int>(rank)};
  for (Py_ssize_t dimension = 0; dimension < rank; ++dimension) {
    tensor.shape.at(static_cast<std::size_t>(dimension)) = to_integer(PyTuple_GetItem(shape, dimension));
    tensor.strides.at(static_cast<std::size_t>(dimension)) = to_integer(PyTuple_GetItem(strides, dimension));
  }
  return tensor;
}

}  // namespace

Tensor to_tensor(PyObject* view, std::string_view name) {
  return is_exchanged(view) ? read_exchanged(view, name) : read_view(view, name);
}

Arguments::Arguments(PyObject* tuple, std::optional<Device> device)
    : tuple_(tuple), size_(size_of(tuple, "arguments")), device_(device) {}

void Arguments::finish() const {
  if (has_more()) core::fail(Error::Kind::invalid_argument, "too many arguments");
}

PyObject* Arguments::next() {
  if (!has_more()) core::fail(Error::Kind::invalid_argument, "too few arguments");
  return PyTuple_GetItem(tuple_, position_++);
}

PyObject* Arguments::make_output(const Tensor& wanted) {
  output_ = new_tensor(PyTuple_GetItem(tuple_, 0), wanted);
  return output_.get();
}

Tensor Arguments::placed(PyObject* view, std::string_view name) const {
  Tensor tensor = to_tensor(view, name);
  if (device_) tensor.device = *device_;
  return tensor;
}

Tensor with_last_size(Tensor tensor, std::int64_t size) {
  if (tensor.rank > 0) tensor.shape.at(tensor.rank - 1) = size;
  return tensor;
}

Tensor with_last_size(const Tensor& tensor, const Tensor& other) {
  return with_last_size(tensor, other.rank > 0 ? other.shape.at(other.rank - 1) : 0);
}

Tensor widened(Tensor tensor) {
  if (core::bytes_of(tensor.type) == 1) tensor.type = DataType::bfloat16;
  return tensor;
}

}  // namespace warpfit::python
