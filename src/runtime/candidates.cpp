#include "runtime/candidates.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <utility>

#include "core/bounded_list.hpp"
#include "core/errors.hpp"
#include "core/hash.hpp"

namespace warpfit::runtime {
namespace {

// Each candidate may cost a compilation. Planning a choice takes microseconds, but their number is exponential.
constexpr std::size_t most_candidates = 64;
constexpr int most_choices = 20000;

/// Counts the parts of a choice that the planner offers.
class Audit final : public Offers {
 public:
  explicit Audit(std::string_view choice) : pin_(choice) {}

  void kernel(std::string_view name) override { has_kernel_ = has_kernel_ || name == pin_.name(); }

  void setting(std::string_view key, std::span<const int> values) override {
    const std::optional<int> value = pin_.setting(key);
    if (value && std::ranges::count(values, *value) != 0 && std::ranges::count(offered_, key) == 0) {
      offered_.push_back(key);
    }
  }

  [[nodiscard]] bool passed() const { return has_kernel_ && std::cmp_equal(offered_.size(), pin_.setting_count()); }

 private:
  Pin pin_;
  bool has_kernel_ = false;
  core::BoundedList<std::string_view, 32> offered_;
};

/// All that the planner offers under a choice, in its order, up to where it may refuse that choice.
class Menu final : public Offers {
 public:
  struct Setting {
    std::string key;
    std::vector<int> values;
  };

  Menu(std::string_view choice, const Planner& planner) {
    try {
      planner(Pin(choice, this));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): one setting more may make a refused choice fit.
    }
  }

  void kernel(std::string_view name) override {
    if (std::ranges::count(kernels_, name) == 0) kernels_.emplace_back(name);
  }

  void setting(std::string_view key, std::span<const int> values) override {
    auto found = std::ranges::find(settings_, key, &Setting::key);
    if (found == settings_.end()) found = settings_.insert(found, {std::string(key), {}});
    for (const int value : values) {
      if (std::ranges::count(found->values, value) == 0) found->values.push_back(value);
    }
  }

  [[nodiscard]] const std::vector<std::string>& kernels() const { return kernels_; }

  /// The choices with one setting more. It comes after all that `choice` has, so that no set is reached twice.
  [[nodiscard]] std::vector<std::string> extensions(const std::string& choice) const {
    const Pin pin(choice);
    std::vector<std::string> choices;
    for (const auto& [key, values] : settings_) {
      if (pin.setting(key)) {
        choices.clear();
        continue;
      }
      for (const int value : values) {
        choices.push_back(core::concat(choice, pin.setting_count() == 0 ? ":" : ",", key, "=", value));
      }
    }
    return choices;
  }

 private:
  std::vector<std::string> kernels_;
  std::vector<Setting> settings_;
};

}  // namespace

std::optional<Plan> plan_choice(std::string_view choice, const Planner& planner, const DeviceInfo& device) {
  try {
    Audit audit(choice);
    const Plan plan = planner(Pin(choice, &audit));
    for (const Launch& launch : plan.launches) check_limits(launch, device);
    if (audit.passed()) return plan;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): whatever the reason, the choice does not stand.
  }
  return std::nullopt;
}

core::Line fingerprint(const Plan& plan) {
  std::uint64_t hash = core::hash_of(core::Line(plan.workspace_bytes).text());
  for (const Launch& launch : plan.launches) {
    const core::Line line(" ", launch.kernel.source->name, " ", launch.blocks, " ", launch.kernel.threads, " ",
                          launch.shared_bytes, " ", launch.splits);
    hash = core::hash_of(line.text(), hash);
  }
  return core::Line(core::hexadecimal(hash).text().substr(8));
}

std::vector<Candidate> find_candidates(const Planner& planner, const DeviceInfo& device) {
  std::vector<Candidate> found{{"", planner(Pin())}};
  const auto is_new = [&](const Plan& plan) {
    return std::ranges::none_of(
        found, [&](const Candidate& old) { return std::ranges::equal(old.plan.launches, plan.launches); });
  };

  const Menu untuned("", planner);
  std::deque<std::string> waiting(untuned.kernels().begin(), untuned.kernels().end());
  for (int tried = 0; !waiting.empty() && tried < most_choices && found.size() < most_candidates; ++tried) {
    const std::string choice = std::move(waiting.front());
    waiting.pop_front();
    if (const auto plan = plan_choice(choice, planner, device); plan && is_new(*plan)) found.push_back({choice, *plan});
    for (std::string& longer : Menu(choice, planner).extensions(choice)) waiting.push_back(std::move(longer));
  }
  return found;
}

std::optional<Plan> find_plan_within(std::size_t workspace_bytes, const Planner& planner, const DeviceInfo& device) {
  const Plan untuned = planner(Pin());
  std::vector<std::string> kernels = Menu("", planner).kernels();
  const auto own = std::ranges::find_if(kernels, [&](const std::string& kernel) {
    return std::ranges::any_of(untuned.launches,
                               [&](const Launch& launch) { return launch.kernel.source->name == kernel; });
  });
  std::ranges::rotate(kernels, own);
  for (const std::string& kernel : kernels) {
    std::vector<std::string> choices = Menu(kernel, planner).extensions(kernel);
    choices.insert(choices.begin(), kernel);
    for (const std::string& choice : choices) {
      auto plan = plan_choice(choice, planner, device);
      if (plan && plan->workspace_bytes <= workspace_bytes) return plan;
    }
  }
  return std::nullopt;
}

}  // namespace warpfit::runtime
