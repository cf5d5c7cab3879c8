#include "runtime/tuning_file.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <set>
#include <system_error>
#include <utility>

#include "core/errors.hpp"
#include "runtime/system.hpp"

namespace warpfit::runtime {
namespace {

namespace fs = std::filesystem;
using Lines = std::vector<std::string>;

constexpr std::string_view heading = "warpfit tuning records, format ";
constexpr std::string_view format = "1";
constexpr std::size_t most_bytes = std::size_t{16} << 20U;  // Over 50,000 records: a larger file is something else.
constexpr std::size_t key_width = 9;

struct Field {
  std::string_view key;
  std::string TuningRecord::* value;
};

constexpr std::array<Field, 5> fields{{{"problem", &TuningRecord::problem},
                                       {"gpu", &TuningRecord::gpu},
                                       {"choice", &TuningRecord::choice},
                                       {"plans", &TuningRecord::plans},
                                       {"time", &TuningRecord::time}}};

template <typename... Pieces>
[[noreturn]] void refuse(const fs::path& path, const Pieces&... pieces) {
  core::fail(Error::Kind::invalid_argument, to_text(path), " ", pieces...);
}

/// Takes any system's line ends.
Lines read_lines(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) return {};
  if (error) refuse(path, "cannot be read: ", error.message());
  if (!fs::is_regular_file(status)) refuse(path, "is not a file");
  if (fs::file_size(path, error) > most_bytes) refuse(path, "is too large to hold tuning records");
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse(path, "cannot be read");

  Lines lines(1);
  char previous = 0;
  for (std::istreambuf_iterator<char> letter(file), end; letter != end; previous = *letter++) {
    if (*letter != '\r' && *letter != '\n') {
      lines.back() += *letter;
    } else if (*letter == '\r' || previous != '\r') {
      lines.emplace_back();
    }
  }
  return lines;
}

/// A line without its comment, and with one space between its words.
std::string content_of(std::string_view line) {
  constexpr std::array<std::string_view, 4> blanks{" ", "\t", "\xC2\xA0", "\xEF\xBB\xBF"};  // No-break space, BOM.
  std::string content;
  for (line = line.substr(0, line.find('#')); !line.empty();) {
    const auto* blank = std::ranges::find_if(blanks, [&](std::string_view each) { return line.starts_with(each); });
    if (blank == blanks.end()) {
      content += line.front();
    } else if (!content.empty() && content.back() != ' ') {
      content += ' ';
    }
    line.remove_prefix(blank == blanks.end() ? 1 : blank->size());
  }
  if (content.ends_with(' ')) content.pop_back();
  return content;
}

/// Collects records line by line. A record ends with its last field, or is dropped where the next one starts, so
/// that damage to one never reaches another.
class Parser {
 public:
  Parser(const fs::path& path, const Lines& lines) : file_{path} {
    for (int number = 1; const std::string& line : lines) read(content_of(line), number++);
    drop_open_record();
  }

  [[nodiscard]] bool has_heading() const { return has_heading_; }
  [[nodiscard]] const TuningFile& file() const { return file_; }

 private:
  void read(std::string_view line, int number) {
    if (line.empty()) return;
    if (line.starts_with(heading)) {  // Files that were joined have several.
      if (const std::string_view found = line.substr(heading.size()); found != format) {
        refuse(file_.path, "has format ", found, ", and this release of warpfit reads format ", format);
      }
      has_heading_ = true;
    } else if (has_heading_) {
      read_field(line, number);
    } else {
      refuse(file_.path, "is not UTF-8 text that starts with \"", heading, format, "\"");
    }
  }

  void read_field(std::string_view line, int number) {
    const std::size_t space = line.find(' ');
    const auto* field = std::ranges::find(fields, line.substr(0, space), &Field::key);
    const bool is_field = field != fields.end() && space != std::string_view::npos;
    if (is_field && (field == fields.begin() || !(open_.*field->value).empty())) drop_open_record();
    open_.lines.push_back(number);
    if (!is_field) return;
    open_.*field->value = line.substr(space + 1);
    if (missing_field() != nullptr) return;
    if (open_.lines.size() == fields.size()) file_.records.push_back(std::exchange(open_, {}));
    drop_open_record();
  }

  [[nodiscard]] const Field* missing_field() const {
    const auto* field = std::ranges::find_if(fields, [&](const Field& each) { return (open_.*each.value).empty(); });
    return field == fields.end() ? nullptr : field;
  }

  void drop_open_record() {
    if (open_.lines.empty()) return;
    const Field* missing = missing_field();
    file_.damage.push_back(
        core::concat("the record at ", to_text(file_.path), ":", open_.lines.front(), " has ",
                     missing == nullptr ? "a line too many" : core::concat("no ", missing->key, " line")));
    open_ = {};
  }

  TuningFile file_;
  TuningRecord open_;
  bool has_heading_ = false;
};

fs::path path_from_environment() {
  if (environment("WARPFIT_TUNING") == "off") return {};
  if (fs::path named = environment_path("WARPFIT_TUNING"); !named.empty()) return named;
  const fs::path folder = user_settings_folder();
  return folder.empty() ? folder : folder / "warpfit" / "tuning.txt";
}

}  // namespace

TuningFile TuningFile::from_environment() {
  const fs::path path = path_from_environment();
  if (path.empty()) return {};
  try {
    return Parser(path, read_lines(path)).file();
  } catch (const Error& error) {
    return {.path = path, .damage = {error.what()}};
  }
}

std::string text_with_record(const fs::path& path, const TuningRecord& record) {
  const Lines lines = read_lines(path);
  const Parser parser(path, lines);
  std::set<int> replaced;
  for (const TuningRecord& old : parser.file().records) {
    if (old.problem == record.problem && old.gpu == record.gpu) replaced.insert(old.lines.begin(), old.lines.end());
  }

  std::string text = parser.has_heading() ? "" : core::concat(heading, format, "\n");
  for (int number = 1; const std::string& line : lines) {
    if (!replaced.contains(number++) && !(line.empty() && text.ends_with("\n\n"))) text += line + "\n";
  }
  if (text.ends_with("\n\n")) text.pop_back();
  if (record.choice.empty()) return text;
  text += '\n';
  for (const auto& [key, value] : fields) {
    text += core::concat(key, std::string(key_width - key.size(), ' '), record.*value, "\n");
  }
  return text;
}

}  // namespace warpfit::runtime
