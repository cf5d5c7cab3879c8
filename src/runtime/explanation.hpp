// A plan, with what a person needs to read it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"

namespace warpfit::runtime {

struct Explanation {
  std::string problem;
  std::optional<DeviceInfo> device{};  // Empty for the CPU, which has a kernel's name in place of a plan.
  Plan plan{};
  std::string tuning{};  // What became of the problem's tuning record, if it has one.
  std::string_view cpu_kernel{};

  [[nodiscard]] std::string text() const;
};

}  // namespace warpfit::runtime
