// What WARPFIT_LOG=1 prints.
#pragma once

#include <string>

namespace warpfit::runtime {

bool logging();

/// When logging, prints the message on standard error, unless it has been printed before.
void log_once(const std::string& message);

/// The same, whether or not logging is on.
void warn_once(const std::string& message);

}  // namespace warpfit::runtime
