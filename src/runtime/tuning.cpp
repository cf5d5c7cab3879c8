#include "runtime/tuning.hpp"

#include <algorithm>
#include <atomic>
#include <forward_list>
#include <map>
#include <mutex>

#include "core/errors.hpp"
#include "core/lazy.hpp"
#include "runtime/log.hpp"
#include "runtime/profiles.hpp"
#include "runtime/system.hpp"

namespace warpfit::runtime {
namespace {

struct Entry {
  explicit Entry(const TuningRecord& its_record) : record(&its_record) {}

  const TuningRecord* record;
  std::atomic<bool> has_warned = false;  // Spares later calls the wording.
};

struct Index {
  Index() {
    for (const std::string& damage : file.damage) warn_once(damage + ", so tuning passes over it");
    for (const TuningRecord& record : file.records) by_problem.emplace(record.problem, record);
  }

  TuningFile file = TuningFile::from_environment();
  std::multimap<std::string_view, Entry> by_problem;  // A problem's entries are in the file's order.
};

class Indices {
 public:
  Indices() { reload(); }

  [[nodiscard]] Index& newest() const { return *newest_.load(std::memory_order_acquire); }

  void reload() {
    const std::scoped_lock lock(writer_);
    newest_.store(&all_.emplace_front(), std::memory_order_release);
  }

 private:
  std::atomic<Index*> newest_;
  std::forward_list<Index> all_;  // Another thread may still be reading an older one.
  std::mutex writer_;
};

/// A profile is named as its cards are, less their maker and model: "H100" takes the records of an "NVIDIA H100 80GB
/// HBM3" with as many SMs. So `precompile` compiles the kernels that the card will ask for.
bool is_for(const TuningRecord& record, const DeviceInfo& device) {
  const core::Line name = tuning_name(device);
  if (record.gpu == name.text()) return true;
  return std::ranges::any_of(profiles(), [&](const Profile& profile) { return profile.device.name == device.name; }) &&
         record.gpu.find(core::Line(" ", device.name, " ").text()) != std::string::npos &&
         record.gpu.ends_with(name.text().substr(device.name.size()));
}

std::string_view try_record(const TuningRecord& record, const DeviceInfo& device, const Planner& planner, Plan& plan) {
  if (!is_for(record, device)) return "is for another GPU";
  const core::Line untuned(fingerprint(plan), " -> ");
  if (!record.plans.starts_with(untuned.text()))
    return "is out of date, or for other strides: the untuned plan differs";
  const std::optional<Plan> chosen = plan_choice(record.choice, planner, device);
  if (!chosen) return "is out of date or damaged: the planner does not offer its choice";
  if (record.plans != core::Line(untuned, fingerprint(*chosen)).text()) {
    return "is out of date or damaged: its choice is not the plan that was timed";
  }
  plan = *chosen;
  return {};
}

}  // namespace

const TuningFile& tuning_file() { return core::immortal<Indices>().newest().file; }

void reload_tuning_file() { core::immortal<Indices>().reload(); }

core::Line tuning_name(const DeviceInfo& device) {
  return core::Line(device.name, " (sm_", device.capability, ", ", device.sm_count, " SMs)");
}

std::string Verdict::text() const {
  if (record == nullptr) return "";
  const std::string place = core::concat("the record at ", to_text(tuning_file().path), ":", record->lines.front());
  if (objection.empty()) return core::concat(place, " chose ", record->choice, " (", record->time, ")");
  return core::concat(place, " is passed over, as it ", objection);
}

Verdict apply_record(std::string_view problem, const DeviceInfo& device, const Planner& planner, Plan& plan) {
  Entry* entry = nullptr;  // The last for this GPU, or else the first.
  for (auto [each, end] = core::immortal<Indices>().newest().by_problem.equal_range(problem); each != end; ++each) {
    if (entry == nullptr || is_for(*each->second.record, device)) entry = &each->second;
  }
  if (entry == nullptr) return {};
  const Verdict verdict{entry->record, try_record(*entry->record, device, planner, plan)};
  if (!verdict.objection.empty() && !entry->has_warned.exchange(true)) {
    warn_once(core::concat(problem, ", on ", device.name, ": ", verdict.text(), "; tune again, or delete the record"));
  }
  return verdict;
}

std::optional<std::string>& choice_on_trial() {
  thread_local std::optional<std::string> choice;
  return choice;
}

}  // namespace warpfit::runtime
