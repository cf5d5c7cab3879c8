#include "reports.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "runtime/target.hpp"

namespace warpfit::python {
namespace {

Object names_of(Features features) {
  std::vector<std::string_view> names;
  for (const auto& [feature, name] : runtime::all_features) {
    if (features.has(feature)) names.push_back(name);
  }
  return list(names, [](std::string_view name) { return name; });
}

Features to_features(PyObject* names) {
  const Object tuple = own(PySequence_Tuple(names));
  Features features;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple.get()); ++i) {
    const std::string_view name = to_string(PyTuple_GetItem(tuple.get(), i));
    const auto found = std::find_if(runtime::all_features.begin(), runtime::all_features.end(),
                                    [&](const runtime::NamedFeature& known) { return known.name == name; });
    if (found == runtime::all_features.end())
      core::fail(Error::Kind::invalid_argument, "unknown feature \"", name, "\"");
    features.bits |= static_cast<std::uint32_t>(found->feature);
  }
  return features;
}

Object report_launch(std::string_view name, std::string_view config, const runtime::Launch& launch) {
  return dict({{"name", name},
               {"config", config},
               {"shared_bytes", launch.shared_bytes},
               {"threads", launch.kernel.threads},
               {"blocks", launch.blocks},
               {"blocks_per_sm", launch.kernel.blocks_per_sm}});
}

Object report_launches(const runtime::Explanation& explanation) {
  if (!explanation.device) {
    return list(std::array{explanation.cpu_kernel},
                [](std::string_view name) { return report_launch(name, "", {.kernel = {.blocks_per_sm = 0}}); });
  }
  return list(explanation.plan.launches, [](const runtime::Launch& launch) {
    return report_launch(launch.kernel.source->name, launch.kernel.source->print_config(launch.kernel), launch);
  });
}

}  // namespace

Object report(const runtime::DeviceInfo& device) {
  return dict({{"name", device.name},
               {"capability", device.capability},
               {"features", names_of(device.features)},
               {"sm_count", device.sm_count},
               {"shared_bytes_per_block", device.shared_bytes_per_block},
               {"shared_bytes_per_sm", device.shared_bytes_per_sm},
               {"reserved_shared_bytes", device.reserved_shared_bytes},
               {"threads_per_block", device.threads_per_block},
               {"threads_per_sm", device.threads_per_sm},
               {"registers_per_sm", device.registers_per_sm},
               {"max_blocks", device.max_blocks},
               {"l2_bytes", device.l2_bytes}});
}

runtime::DeviceInfo to_device_info(PyObject* fields) {
  const auto field = [&](const char* key) { return own(PyMapping_GetItemString(fields, key)); };
  const auto at_least = [&](int least, const char* key) {
    const int value = to_int(field(key).get());
    if (value < least) core::fail(Error::Kind::invalid_argument, key, " is ", value, "; it must be at least ", least);
    return value;
  };
  return {.name = std::string(to_string(field("name").get())),
          .capability = at_least(1, "capability"),
          .features = to_features(field("features").get()),
          .sm_count = at_least(1, "sm_count"),
          .shared_bytes_per_block = at_least(1, "shared_bytes_per_block"),
          .shared_bytes_per_sm = at_least(1, "shared_bytes_per_sm"),
          .reserved_shared_bytes = at_least(0, "reserved_shared_bytes"),
          .threads_per_block = at_least(1, "threads_per_block"),
          .threads_per_sm = at_least(1, "threads_per_sm"),
          .registers_per_sm = at_least(1, "registers_per_sm"),
          .max_blocks = at_least(1, "max_blocks"),
          .l2_bytes = at_least(0, "l2_bytes")};
}

Object report(const runtime::Explanation& explanation) {
  const auto report_refusal = [](const runtime::Refusal& refusal) {
    return dict({{"name", refusal.kernel}, {"reason", refusal.text()}});
  };
  return dict({{"problem", explanation.problem},
               {"device", explanation.device ? report(*explanation.device) : none()},
               {"kernels", report_launches(explanation)},
               {"passed_over", list(explanation.plan.passed_over, report_refusal)},
               {"workspace_bytes", explanation.plan.workspace_bytes},
               {"tuning", explanation.tuning.empty() ? none() : to_python(explanation.tuning)},
               {"text", explanation.text()}});
}

Object report(const runtime::Compilation& compilation) {
  const std::string& image = compilation.image;
  return dict({{"name", compilation.name},
               {"target", compilation.target},
               {"source", compilation.source},
               {"image", own(PyBytes_FromStringAndSize(image.data(), static_cast<Py_ssize_t>(image.size())))},
               {"log", compilation.log},
               {"seconds", compilation.seconds}});
}

Object report(const runtime::CachedKernel& kernel) {
  return dict({{"name", kernel.name}, {"target", kernel.target}, {"path", kernel.path}, {"compiled", kernel.compiled}});
}

}  // namespace warpfit::python
