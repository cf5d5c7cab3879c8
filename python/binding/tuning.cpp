#include "tuning.hpp"

#include <optional>
#include <string>

#include "arguments.hpp"
#include "runtime/system.hpp"
#include "runtime/tuning.hpp"

namespace warpfit::python {

Object report_candidates(std::string_view problem, const runtime::DeviceInfo& device, const runtime::Planner& planner) {
  const auto report = [](const runtime::Candidate& candidate) {
    return dict({{"choice", candidate.choice}, {"fingerprint", runtime::fingerprint(candidate.plan).text()}});
  };
  return dict({{"problem", problem},
               {"gpu", runtime::tuning_name(device).text()},
               {"candidates", list(runtime::find_candidates(planner, device), report)}});
}

Object try_choice(PyObject* choice) {
  runtime::choice_on_trial() = choice == Py_None ? std::nullopt : std::optional<std::string>(to_string(choice));
  return none();
}

Object tuning_status() {
  const auto file = without_gil(runtime::TuningFile::from_environment);
  return dict({{"path", file.path.empty() ? none() : to_python(runtime::to_text(file.path))},
               {"records", file.records.size()},
               {"damage", list(file.damage, [](std::string_view text) { return text; })}});
}

Object tuning_text_with(PyObject* path, PyObject* record) {
  const auto field = [&](const char* key) {
    return std::string(to_string(own(PyMapping_GetItemString(record, key)).get()));
  };
  const std::string text =
      runtime::text_with_record(runtime::to_path(to_path_text(path)),
                                {field("problem"), field("gpu"), field("choice"), field("plans"), field("time")});
  return own(PyBytes_FromStringAndSize(text.data(), std::ssize(text)));
}

Object reload_tuning() {
  without_gil(runtime::reload_tuning_file);
  return none();
}

}  // namespace warpfit::python
