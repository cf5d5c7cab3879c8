// What a planner returns. Making one allocates nothing, because every call plans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/bounded_list.hpp"
#include "runtime/device_info.hpp"
#include "runtime/kernel.hpp"

namespace warpfit::runtime {

struct Launch {
  Kernel kernel;
  std::int64_t blocks = 0;
  int shared_bytes = 0;
  int splits = 1;  // Parts into which the kernel divides each sum.

  friend bool operator==(const Launch&, const Launch&) = default;
};

/// Throws an Error unless the launch fits. A planner's mistake must show on every GPU, and not only on the one whose
/// limit it breaks.
void check_limits(const Launch& launch, const DeviceInfo& device);

/// Why a faster kernel does not run.
struct Refusal {
  std::string_view kernel;
  std::string_view reason;  // A literal, in which "{}" stands for `number`.
  std::int64_t number = 0;

  [[nodiscard]] std::string text() const;
};

struct Plan {
  core::BoundedList<Launch, 8> launches;  // In the order in which they run.
  core::BoundedList<Refusal, 6> passed_over;
  std::size_t workspace_bytes = 0;
};

/// Hears the choices that a planner offers to tuning.
class Offers {
 public:
  virtual void kernel(std::string_view name) = 0;
  virtual void setting(std::string_view key, std::span<const int> values) = 0;

 protected:
  ~Offers() = default;
};

/// Holds a planner to one kernel, and overrides its settings: "name" or "name:setting=1,setting=2". It comes from
/// WARPFIT_KERNEL, or from a tuning record.
///
/// Tuning tries, and a record may hold, only what the planner offers while it plans. A planner must refuse any
/// combination of its offers that would not run correctly.
class Pin {
 public:
  Pin() = default;
  /// `text` and `offers` must outlive the pin. Throws an Error if the text is malformed.
  explicit Pin(std::string_view text, Offers* offers = nullptr);

  /// Empty when nothing is pinned.
  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] int setting_count() const;
  /// True when nothing is pinned, or the name is `kernel` or its last words: "portable" allows
  /// "attention_forward_portable".
  [[nodiscard]] bool allows(std::string_view kernel) const;
  /// Offers a kernel that obeys all the problem's options. Whether a planner does so must not depend on the pin.
  void offer(std::string_view kernel) const {
    if (offers_ != nullptr) offers_->kernel(kernel);
  }

  /// The pinned value. Offers `values`; a setting with none is for tests alone.
  [[nodiscard]] std::optional<int> setting(std::string_view key, std::span<const int> values = {}) const {
    if (offers_ != nullptr) offers_->setting(key, values);
    return settings_.empty() ? std::nullopt : find(key);
  }
  [[nodiscard]] std::optional<int> setting(std::string_view key, std::initializer_list<int> values) const {
    return setting(key, std::span(values.begin(), values.size()));
  }

 private:
  [[nodiscard]] std::optional<int> find(std::string_view key) const;

  std::string_view name_;
  std::string_view settings_;
  Offers* offers_ = nullptr;
};

}  // namespace warpfit::runtime
