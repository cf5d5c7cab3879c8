#include "runtime/log.hpp"

#include <cstdio>
#include <mutex>
#include <unordered_set>

#include "core/lazy.hpp"
#include "runtime/system.hpp"

namespace warpfit::runtime {
namespace {

struct Printed {
  std::mutex mutex;
  std::unordered_set<std::string> messages;
};

void print_once(const std::string& message) {
  auto& printed = core::immortal<Printed>();
  const std::scoped_lock lock(printed.mutex);
  if (printed.messages.insert(message).second) std::fprintf(stderr, "warpfit: %s\n", message.c_str());
}

}  // namespace

bool logging() {
  const std::string_view value = environment("WARPFIT_LOG");
  return !value.empty() && value != "0";
}

void log_once(const std::string& message) {
  if (logging()) print_once(message);
}

void warn_once(const std::string& message) { print_once("warning: " + message); }

}  // namespace warpfit::runtime
