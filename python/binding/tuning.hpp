// The functions of warpfit._native that serve `warpfit tune`.
#pragma once

#include <string_view>

#include "object.hpp"
#include "runtime/candidates.hpp"
#include "runtime/device_info.hpp"

namespace warpfit::python {

Object report_candidates(std::string_view problem, const runtime::DeviceInfo& device, const runtime::Planner& planner);
Object try_choice(PyObject* choice);
Object tuning_status();
Object tuning_text_with(PyObject* path, PyObject* record);
Object reload_tuning();

}  // namespace warpfit::python
