#include "runtime/plan.hpp"

#include "core/errors.hpp"
#include "core/text.hpp"

namespace warpfit::runtime {
namespace {

// Removes the text up to the first separator, and that too, and returns the text.
std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view taken = rest.substr(0, rest.find(separator));
  rest.remove_prefix(taken.size() == rest.size() ? taken.size() : taken.size() + 1);
  return taken;
}

struct Setting {
  std::string_view key;
  std::optional<int> value;
};

Setting take_setting(std::string_view& rest) {
  std::string_view text = take_until(rest, ',');
  const std::string_view key = take_until(text, '=');
  return {key, key.empty() ? std::nullopt : core::parse_integer<int>(text)};
}

}  // namespace

std::string Refusal::text() const {
  const std::size_t place = reason.find("{}");
  if (place == std::string_view::npos) return std::string(reason);
  return core::concat(reason.substr(0, place), number, reason.substr(place + 2));
}

void check_limits(const Launch& launch, const DeviceInfo& device) {
  const auto require = [&](std::int64_t asked, std::int64_t least, std::int64_t most, std::string_view what) {
    if (asked >= least && asked <= most) return;
    core::fail(Error::Kind::device, launch.kernel.source->name, " was planned with ", asked, " ", what, ", but ",
               device.name, " allows ", least, " to ", most, "; please report this");
  };
  require(launch.blocks, 1, device.max_blocks, "blocks");
  require(launch.kernel.threads, 1, device.threads_per_block, "threads");
  require(launch.shared_bytes, 0, device.shared_bytes_per_block, "bytes of shared memory");
}

Pin::Pin(std::string_view text, Offers* offers) : settings_(text), offers_(offers) {
  name_ = take_until(settings_, ':');
  bool well_formed = text.empty() || !name_.empty();
  for (std::string_view rest = settings_; well_formed && !rest.empty();)
    well_formed = take_setting(rest).value.has_value();
  if (!well_formed) {
    core::fail(Error::Kind::invalid_argument, "WARPFIT_KERNEL is \"", text,
               "\"; it must be a kernel's name, or have the form name:setting=1,setting=2");
  }
}

int Pin::setting_count() const {
  int count = 0;
  for (std::string_view rest = settings_; !rest.empty(); ++count) take_setting(rest);
  return count;
}

bool Pin::allows(std::string_view kernel) const {
  if (name_.empty() || kernel == name_) return true;
  return kernel.ends_with(name_) && kernel[kernel.size() - name_.size() - 1] == '_';
}

std::optional<int> Pin::find(std::string_view key) const {
  for (std::string_view rest = settings_; !rest.empty();) {
    const Setting setting = take_setting(rest);
    if (setting.key == key) return setting.value;
  }
  return std::nullopt;
}

}  // namespace warpfit::runtime
