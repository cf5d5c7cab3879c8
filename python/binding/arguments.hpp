// Reads Python values. A value of the wrong type raises TypeError.
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/errors.hpp"
#include "object.hpp"
#include "warpfit/tensor.hpp"

namespace warpfit::python {

/// An integer too large for 64 bits becomes the nearest that fits.
std::int64_t to_integer(PyObject* object);
int to_int(PyObject* object);
double to_real(PyObject* object);
void* to_address(PyObject* object);
/// Lives as long as the object.
std::string_view to_string(PyObject* object);
/// A str, bytes or path-like object, in the file system's encoding.
std::string to_path_text(PyObject* object);
/// `name` is the argument's, for messages.
Tensor to_tensor(PyObject* view, std::string_view name);

/// Reads an operation's tuple of arguments from first to last.
class Arguments {
 public:
  /// A `device` replaces that of every tensor.
  Arguments(PyObject* tuple, std::optional<Device> device);

  Tensor tensor(std::string_view name) { return placed(next(), name); }
  std::optional<Tensor> optional_tensor(std::string_view name) {
    return unless_none([&](PyObject* view) { return placed(view, name); });
  }
  /// The tensor given; or in place of an ellipsis, a new one with the shape, type and device of `wanted()`. The inputs
  /// are not yet checked, so `wanted` must bear with any rank.
  template <typename Wanted>
  Tensor output(std::string_view name, const Wanted& wanted) {
    PyObject* given = next();
    return placed(given == Py_Ellipsis ? make_output(wanted()) : given, name);
  }
  std::optional<std::int64_t> optional_integer() { return unless_none(to_integer); }
  std::optional<double> optional_real() { return unless_none(to_real); }

  /// One of the enumerators from the first to `last`.
  template <typename Enum>
  Enum choice(std::string_view name, Enum last) {
    const std::int64_t code = to_integer(next());
    if (code < 0 || code > static_cast<std::int64_t>(last)) {
      core::fail(Error::Kind::invalid_argument, name, " has the unknown code ", code);
    }
    return static_cast<Enum>(code);
  }

  [[nodiscard]] bool has_more() const { return position_ != size_; }

  /// Throws an Error if some have not been read.
  void finish() const;

  /// What `output` has made, or None.
  Object take_output() { return output_ ? std::move(output_) : none(); }

 private:
  PyObject* next();
  PyObject* make_output(const Tensor& wanted);

  template <typename Convert>
  std::optional<std::invoke_result_t<Convert, PyObject*>> unless_none(Convert convert) {
    PyObject* object = next();
    if (object == Py_None) return std::nullopt;
    return convert(object);
  }

  [[nodiscard]] Tensor placed(PyObject* view, std::string_view name) const;

  PyObject* tuple_;
  Py_ssize_t size_;
  Py_ssize_t position_ = 0;
  std::optional<Device> device_;
  Object output_;
};

/// The shape of an output that differs from an input in its last size alone.
Tensor with_last_size(Tensor tensor, std::int64_t size);
/// The same, with the size taken from the end of another's shape.
Tensor with_last_size(const Tensor& tensor, const Tensor& other);
/// With bfloat16 for a type of 8 bits.
Tensor widened(Tensor tensor);

}  // namespace warpfit::python
