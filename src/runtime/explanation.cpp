#include "runtime/explanation.hpp"

#include <cstddef>
#include <cstdint>

#include "core/errors.hpp"

namespace warpfit::runtime {
namespace {

std::string size_text(std::int64_t bytes) {
  constexpr std::int64_t kib = 1024;
  constexpr std::int64_t mib = kib * kib;
  if (bytes < kib) return core::concat(bytes, " bytes");
  return bytes < 10 * mib ? core::concat(ceil_div(bytes, kib), " KiB") : core::concat(ceil_div(bytes, mib), " MiB");
}

}  // namespace

std::string Explanation::text() const {
  if (!device) return core::concat(problem, ", on the CPU\n  runs         ", cpu_kernel);

  std::size_t width = 0;
  for (const Launch& launch : plan.launches) width = max(width, launch.kernel.source->name.size());
  for (const Refusal& refusal : plan.passed_over) width = max(width, refusal.kernel.size());
  const auto column = [&](std::string_view name) {
    return core::concat(name, std::string(width - name.size() + 3, ' '));
  };

  std::string text = core::concat(problem, ", on ", device->name, " (sm_", device->capability, ", ", device->sm_count,
                                  " SMs, ", size_text(device->shared_bytes_per_block), " shared)");
  if (plan.launches.empty()) text += "\n  runs         nothing: there is no output to write";
  for (const Launch& launch : plan.launches) {
    text += core::concat("\n  runs         ", column(launch.kernel.source->name), size_text(launch.shared_bytes),
                         " shared, ", launch.kernel.threads, " threads, ", launch.blocks,
                         launch.blocks == 1 ? " block" : " blocks");
  }
  for (const Refusal& refusal : plan.passed_over) {
    text += core::concat("\n  passed over  ", column(refusal.kernel), refusal.text());
  }
  if (plan.workspace_bytes != 0) {
    text += core::concat("\n  workspace    ", size_text(static_cast<std::int64_t>(plan.workspace_bytes)));
  }
  if (!tuning.empty()) text += "\n  tuning       " + tuning;
  return text;
}

}  // namespace warpfit::runtime
