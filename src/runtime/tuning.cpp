#include "runtime/tuning.hpp"

#include <algorithm>
#include <atomic>
#include <forward_list>
#include <map>
#include <mutex>
#include <vector>

#include "core/errors.hpp"
#include "core/lazy.hpp"
#include "runtime/log.hpp"
#include "runtime/profiles.hpp"
#include "runtime/system.hpp"

namespace warpfit::runtime {
namespace {

/// How a record is read if the untuned plan is no longer the one that it names.
struct Revision {
  core::Line untuned;                 // The fingerprint that the plan has now.
  std::optional<std::string> choice;  // What now leads to the recorded winner, if that still holds.
};

struct Entry {
  explicit Entry(const TuningRecord& its_record) : record(&its_record) {}

  const TuningRecord* record;
  std::atomic<bool> has_warned = false;  // Spares later calls the wording.
  core::Lazy<Revision> revision;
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

bool starts_from(const TuningRecord& record, const Plan& plan) {
  return record.plans.starts_with(core::Line(fingerprint(plan), " -> ").text());
}

bool ends_in(const TuningRecord& record, const Plan& plan) {
  return record.plans.ends_with(core::Line(" -> ", fingerprint(plan)).text());
}

/// A later release may prefer another tiling of the same kernel. That was in the race too, so the winner stands.
Revision revise(const TuningRecord& record, const DeviceInfo& device, const Planner& planner) {
  const std::vector<Candidate> candidates = find_candidates(planner, device);
  const Plan& untuned = candidates.front().plan;
  const bool was_a_tiling = std::ranges::any_of(candidates, [&](const Candidate& old) {
    const auto is_its_kernel = [&](const Launch& launch) {
      return launch.kernel.source->name == Pin(old.choice).name();
    };
    return starts_from(record, old.plan) && std::ranges::any_of(untuned.launches, is_its_kernel);
  });
  const auto winner =
      std::ranges::find_if(candidates, [&](const Candidate& each) { return ends_in(record, each.plan); });
  if (!was_a_tiling || winner == candidates.end()) return {fingerprint(untuned), std::nullopt};
  return {fingerprint(untuned), winner->choice};
}

std::string_view try_record(Entry& entry, const DeviceInfo& device, const Planner& planner, Plan& plan) {
  const TuningRecord& record = *entry.record;
  if (!is_for(record, device)) return "is for another GPU";
  std::string_view choice = record.choice;
  if (!starts_from(record, plan)) {
    const Revision& revision = entry.revision.get([&] { return revise(record, device, planner); });
    if (!revision.choice || revision.untuned.text() != fingerprint(plan).text()) {
      return "is out of date, or for other strides: the untuned plan differs";
    }
    choice = *revision.choice;
    if (choice.empty()) return {};
  }
  const std::optional<Plan> chosen = plan_choice(choice, planner, device);
  if (!chosen) return "is out of date or damaged: the planner does not offer its choice";
  if (!ends_in(record, *chosen)) return "is out of date or damaged: its choice is not the plan that was timed";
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
  const Verdict verdict{entry->record, try_record(*entry, device, planner, plan)};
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
