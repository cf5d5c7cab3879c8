// How tuning records reach the planner.
//
// The file is read once, so that `workspace_bytes` and the call after it agree. Looking a problem up takes no lock,
// and allocates only to warn, or once for a record whose untuned plan has changed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/line.hpp"
#include "runtime/candidates.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/tuning_file.hpp"

namespace warpfit::runtime {

/// The file in force. The first call reads it, and warns of its damage.
const TuningFile& tuning_file();
/// Reads the file again. A plan may then change between two calls.
void reload_tuning_file();

/// A GPU as records name it: "NVIDIA H200 (sm_90, 132 SMs)".
core::Line tuning_name(const DeviceInfo& device);

/// What became of a problem's record.
struct Verdict {
  const TuningRecord* record = nullptr;
  std::string_view objection{};  // Empty if the record is in use.

  /// Empty if there is no record.
  [[nodiscard]] std::string text() const;
};

/// Replaces the untuned `plan` with the recorded one, if the problem has a record that stands. Warns once of a record
/// that does not.
Verdict apply_record(std::string_view problem, const DeviceInfo& device, const Planner& planner, Plan& plan);

/// The choice that this thread's calls make, in place of WARPFIT_KERNEL and of any record, while tuning tries it.
std::optional<std::string>& choice_on_trial();

}  // namespace warpfit::runtime
