// The functions of warpfit._native, which python/warpfit/_native.pyi documents.
#include <Python.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "arguments.hpp"
#include "exchange.hpp"
#include "object.hpp"
#include "operations.hpp"
#include "pytorch.hpp"
#include "reports.hpp"
#include "runtime/execute.hpp"
#include "runtime/peer_memory.hpp"
#include "tuning.hpp"

namespace warpfit::python {
namespace {

// Operations.

// Planning for a named GPU treats every tensor as being on it.
constexpr Device some_gpu = Device::cuda(0);

// Reads the problem, and hands it to `act` with its own type.
template <typename Act>
Object with_problem(PyObject* name, Arguments& arguments, const Act& act) {
  const std::string_view wanted = to_string(name);
  for (const Operation& operation : operations) {
    if (operation.name != wanted) continue;
    return core::naming_errors(operation.name, [&] { return std::visit(act, operation.read(arguments)); });
  }
  core::fail(Error::Kind::invalid_argument, "unknown operation \"", wanted, "\"");
}

template <typename Act>
Object with_problem(PyObject* name, PyObject* tuple, std::optional<Device> device, const Act& act) {
  Arguments arguments(tuple, device);
  return with_problem(name, arguments, act);
}

void add_workspace(Execution& execution, PyObject* workspace, Device device) {
  const Tensor scratch = to_tensor(workspace, "workspace");
  const std::int64_t length = scratch.shape[0];
  if (scratch.device != device || scratch.rank != 1 || length < 0 || (length > 1 && scratch.strides[0] != 1)) {
    core::fail(Error::Kind::invalid_argument, "workspace must be a vector without gaps on ", device);
  }
  execution.workspace = scratch.data;
  execution.workspace_bytes = static_cast<std::size_t>(length) * static_cast<std::size_t>(core::bytes_of(scratch.type));
}

Object run(PyObject* name, PyObject* tuple, PyObject* stream, PyObject* workspace, PyObject* cpu_threads) {
  return with_problem(name, tuple, std::nullopt, [&](const auto& problem) {
    Execution execution{.stream = to_address(stream), .cpu_threads = to_int(cpu_threads)};
    if (workspace != Py_None) add_workspace(execution, workspace, problem.device);
    return to_python(without_gil([&] { return runtime::try_run(problem, execution); }));
  });
}

Object call(PyObject* name, PyObject* tuple, PyObject* allocate_workspace) {
  Arguments arguments(tuple, std::nullopt);
  return with_problem(name, arguments, [&](const auto& problem) {
    Execution execution = current_execution(problem.device);
    if (const std::size_t bytes = without_gil([&] { return runtime::try_run(problem, execution); })) {
      PyObject* like = PyTuple_GetItem(tuple, 0);
      const Object workspace =
          own(PyObject_CallFunctionObjArgs(allocate_workspace, like, to_python(bytes).get(), nullptr));
      add_workspace(execution, workspace.get(), problem.device);
      without_gil([&] { runtime::run(problem, execution); });
    }
    return arguments.take_output();
  });
}

Object prepare(PyObject* name, PyObject* tuple, PyObject* stream) {
  void* handle = to_address(stream);
  return with_problem(name, tuple, std::nullopt, [&](const auto& problem) {
    without_gil([&] { runtime::prepare(problem, handle); });
    return none();
  });
}

runtime::DeviceInfo named_or_made_up(PyObject* gpu) {
  return PyUnicode_Check(gpu) ? runtime::find_profile(to_string(gpu)).device : to_device_info(gpu);
}

Object explain(PyObject* name, PyObject* tuple, PyObject* gpu) {
  if (gpu == Py_None) {
    return with_problem(name, tuple, std::nullopt, [](const auto& problem) {
      return report(without_gil([&] { return runtime::explain(problem); }));
    });
  }
  const runtime::DeviceInfo device = named_or_made_up(gpu);
  return with_problem(name, tuple, some_gpu,
                      [&](const auto& problem) { return report(runtime::explain(problem, device)); });
}

template <auto Build>
Object build_for(PyObject* name, PyObject* tuple, PyObject* gpu) {
  const runtime::DeviceInfo device = named_or_made_up(gpu);
  return with_problem(name, tuple, some_gpu, [&](const auto& problem) {
    return list(without_gil([&] { return runtime::build_for(problem, device, Build); }),
                [](const auto& result) { return report(result); });
  });
}

Object candidates(PyObject* name, PyObject* tuple, PyObject* gpu) {
  const auto named = gpu == Py_None ? std::nullopt : std::optional(named_or_made_up(gpu));
  return with_problem(name, tuple, named ? std::optional(some_gpu) : std::nullopt, [&](const auto& problem) {
    const runtime::DeviceInfo device =
        named ? *named : without_gil([&] { return runtime::gpu(problem.device.index).current_fit().device; });
    return report_candidates(describe(problem).text(), device, runtime::planner_of(problem, device));
  });
}

Object check() {
  without_gil([] {
    for (const int index : runtime::reporting_gpus()) warpfit::check(Device::cuda(index));
  });
  return none();
}

// Profiles.

Object name_of(const runtime::Profile* profile) { return profile == nullptr ? none() : to_python(profile->name); }

Object profiles() {
  Object result = dict({});
  for (const runtime::Profile& profile : runtime::profiles()) {
    if (PyDict_SetItem(result.get(), name_of(&profile).get(), report(profile.device).get()) != 0) throw PythonError();
  }
  return result;
}

Object find_profile(PyObject* name) { return name_of(&runtime::find_profile(to_string(name))); }

Object current_profile() { return name_of(runtime::current_profile()); }

Object set_profile(PyObject* name) {
  return name_of(runtime::set_profile(name == Py_None ? nullptr : &runtime::find_profile(to_string(name))));
}

// The machine.

Object device_count() { return to_python(without_gil(runtime::system_device_count)); }

Object device_info(PyObject* index) {
  return report(without_gil([number = to_int(index)] { return runtime::gpu(number).info(); }));
}

// `find` returns a library's version and path.
template <typename Find>
Object library_status(const Find& find) {
  try {
    const auto [version, path] = without_gil(find);
    return dict({{"version", runtime::version_text(version)}, {"path", path}, {"error", none()}});
  } catch (const Error& error) {
    return dict({{"version", none()}, {"path", none()}, {"error", error.what()}});
  }
}

Object driver_status() {
  return library_status([] {
    const runtime::Driver& driver = runtime::system_driver();
    return std::pair(driver.version, driver.path);
  });
}

Object nvrtc_status() {
  return library_status([] {
    const runtime::Nvrtc& nvrtc = runtime::system_compiler().nvrtc();
    return std::pair(nvrtc.info().version, nvrtc.path());
  });
}

Object cache_status() {
  const auto cache = runtime::DiskCache::from_environment();
  const auto [usage, error] = without_gil([&] { return std::pair(cache.usage(), cache.probe()); });
  return dict({{"folder", cache.folder().empty() ? none() : to_python(runtime::to_text(cache.folder()))},
               {"kernels", usage.kernels},
               {"bytes", usage.bytes},
               {"limit_bytes", cache.limit_bytes()},
               {"error", error ? to_python(error.message()) : none()}});
}

std::vector<std::string> call_finder(PyObject* finder) {
  std::vector<std::string> paths;
  const PyGILState_STATE state = PyGILState_Ensure();
  try {
    const Object found = own(PySequence_Tuple(own(PyObject_CallNoArgs(finder)).get()));
    for (Py_ssize_t i = 0; i < PyTuple_Size(found.get()); ++i)
      paths.push_back(to_path_text(PyTuple_GetItem(found.get(), i)));
  } catch (const PythonError&) {
    // The search goes on without it, but an interrupt is the user's and must still arrive.
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) PyErr_SetInterrupt();
    PyErr_Clear();
  }
  PyGILState_Release(state);
  return paths;
}

Object set_nvrtc_finder(PyObject* finder) {
  Py_IncRef(finder);  // For good: the runtime outlives the interpreter.
  without_gil([&] { runtime::set_nvrtc_finder([finder] { return call_finder(finder); }); });
  return none();
}

Object accept_tensors(PyObject* type) { return to_python(use_exchange_table_of(type)); }

Object attach_platform(PyObject* path) {
  return list(without_gil([text = to_path_text(path)] { return runtime::attach_platform(text); }),
              [](int index) { return index; });
}

// Memory that processes share.

Object allocate_peer_memory(PyObject* device, PyObject* bytes) {
  const runtime::PeerMemory memory = without_gil([index = to_int(device), size = to_integer(bytes)] {
    return runtime::allocate_peer_memory(index, static_cast<std::size_t>(size));
  });
  const Object address = own(PyLong_FromVoidPtr(memory.address));
  const Object handle = own(PyBytes_FromStringAndSize(memory.handle.data(), std::ssize(memory.handle)));
  return own(PyTuple_Pack(2, address.get(), handle.get()));
}

Object map_peer_memory(PyObject* device, PyObject* bytes) {
  runtime::PeerHandle handle{};
  if (PyBytes_Size(bytes) != std::ssize(handle)) {
    core::fail(Error::Kind::invalid_argument, "a handle must be ", handle.size(), " bytes");
  }
  std::copy_n(PyBytes_AsString(bytes), handle.size(), handle.begin());
  return own(
      PyLong_FromVoidPtr(without_gil([&, index = to_int(device)] { return runtime::map_peer_memory(index, handle); })));
}

template <auto Release>
Object release_peer_memory(PyObject* device, PyObject* address) {
  without_gil([index = to_int(device), memory = to_address(address)] { Release(index, memory); });
  return none();
}

// The boundary with the interpreter.

PyObject* exception_for(Error::Kind kind) {
  if (kind == Error::Kind::invalid_argument) return PyExc_ValueError;
  return kind == Error::Kind::out_of_memory ? PyExc_MemoryError : PyExc_RuntimeError;
}

PyObject* set_exception(PyObject* type, const char* message) { return PyErr_Format(type, "%s", message); }

template <typename... Parameters>
Object spread(Object (*function)(Parameters...), PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t arity = sizeof...(Parameters);
  if (count != arity) return own(PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", arity, count));
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return function(arguments[Index]...);
  }(std::index_sequence_for<Parameters...>());
}

template <auto Function>
PyObject* entry_point(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return spread(Function, arguments, count).release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const Error& error) {
    return set_exception(exception_for(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return set_exception(PyExc_MemoryError, "warpfit: the host is out of memory");
  } catch (const std::exception& error) {
    return set_exception(PyExc_RuntimeError, error.what());
  }
}

template <auto Function>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry_point<Function>)), METH_FASTCALL,
          nullptr};
}

}  // namespace

PyObject* define_module() {
  static std::array methods{
      method<run>("run"),
      method<call>("call"),
      method<prepare>("prepare"),
      method<explain>("explain"),
      method<build_for<&runtime::Compiler::precompile>>("precompile"),
      method<build_for<&runtime::Compiler::compile>>("compile"),
      method<check>("check"),
      method<candidates>("candidates"),
      method<try_choice>("try_choice"),
      method<tuning_status>("tuning_status"),
      method<tuning_text_with>("tuning_text_with"),
      method<reload_tuning>("reload_tuning"),
      method<profiles>("profiles"),
      method<find_profile>("find_profile"),
      method<current_profile>("current_profile"),
      method<set_profile>("set_profile"),
      method<device_count>("device_count"),
      method<device_info>("device_info"),
      method<driver_status>("driver_status"),
      method<nvrtc_status>("nvrtc_status"),
      method<cache_status>("cache_status"),
      method<set_nvrtc_finder>("set_nvrtc_finder"),
      method<accept_tensors>("accept_tensors"),
      method<use_pytorch>("use_pytorch"),
      method<attach_platform>("attach_platform"),
      method<allocate_peer_memory>("allocate_peer_memory"),
      method<release_peer_memory<runtime::free_peer_memory>>("free_peer_memory"),
      method<map_peer_memory>("map_peer_memory"),
      method<release_peer_memory<runtime::unmap_peer_memory>>("unmap_peer_memory"),
      PyMethodDef{},
  };
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "warpfit._native", "The C++ library.", 0, methods.data()};
  return PyModuleDef_Init(&definition);
}

}  // namespace warpfit::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python chooses the name.
PyMODINIT_FUNC PyInit__native() { return warpfit::python::define_module(); }
