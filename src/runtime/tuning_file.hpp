// The file in which `warpfit tune` keeps its winners. docs/tuning.md defines the format, which users' files rely on.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace warpfit::runtime {

struct TuningRecord {
  std::string problem;  // As `describe` words it.
  std::string gpu;
  std::string choice;        // A pin's text.
  std::string plans;         // Fingerprints of the two plans that were timed: "<untuned> -> <chosen>".
  std::string time;          // For people alone.
  std::vector<int> lines{};  // Where it stands in its file, from 1.
};

struct TuningFile {
  std::filesystem::path path;  // Empty if tuning is turned off.
  std::vector<TuningRecord> records{};
  std::vector<std::string> damage{};  // What was passed over, and why.

  /// The file that WARPFIT_TUNING names, or else the user's own. One that does not exist is empty.
  static TuningFile from_environment();
};

/// The file's text with `record` in place of any for the same problem and GPU; a record with no choice only removes
/// those. All other lines stay, damaged ones too. Throws an Error if the file is not in a format known here.
std::string text_with_record(const std::filesystem::path& path, const TuningRecord& record);

}  // namespace warpfit::runtime
