// The plans among which tuning chooses.
//
// A choice is the text of a pin. It stands only if the planner, while obeying it, offers every part of it, and if each
// launch fits the device. The search and the reading of a record both go through `plan_choice`, so that a record can
// give no plan but one that the search would have tried.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/line.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"

namespace warpfit::runtime {

/// Plans one problem for one device.
using Planner = std::function<Plan(const Pin&)>;

/// Empty if the choice does not stand. Allocates nothing if it does.
std::optional<Plan> plan_choice(std::string_view choice, const Planner& planner, const DeviceInfo& device);

/// Eight digits that stand for the kernels' names, grids and memory. They are stored, and so must stay as they are.
core::Line fingerprint(const Plan& plan);

struct Candidate {
  std::string choice;  // Empty for the untuned plan.
  Plan plan;
};

/// The untuned plan, and then the others, each once, those that need the fewest settings first.
std::vector<Candidate> find_candidates(const Planner& planner, const DeviceInfo& device);

/// A plan that needs no more workspace than this, if one setting or another kernel gives one. The untuned plan's
/// kernel is tried first.
std::optional<Plan> find_plan_within(std::size_t workspace_bytes, const Planner& planner, const DeviceInfo& device);

}  // namespace warpfit::runtime
