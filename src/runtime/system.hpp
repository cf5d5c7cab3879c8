// All that the runtime needs from the operating system beyond the standard library.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace warpfit::runtime {

/// A shared library. It stays loaded for the life of the process, because CUDA's cannot be unloaded safely.
class Library {
 public:
  /// `name` is a path, or a file name to search for. Throws an Error with the loader's reason.
  static Library open(const std::string& name);
  /// Whether the process has a library of this file name already, wherever it came from.
  static bool is_loaded(const std::string& name);

  /// Throws an Error if the library does not export `symbol`.
  template <typename Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

  [[nodiscard]] std::string path() const;

 private:
  explicit Library(void* handle) : handle_(handle) {}
  [[nodiscard]] void* address_of(const char* symbol) const;

  void* handle_;
};

/// The locale that this thread has in place of the process's, to be given back to `set_thread_locale`.
void* thread_locale();
void set_thread_locale(void* locale);

std::string driver_file_name();
std::string nvrtc_file_name(int major);
std::string nvrtc_builtins_file_name(int major, int minor);

/// An environment variable's value, empty if it is not set. Does not allocate.
std::string_view environment(const char* name);

/// Paths cross the library's interfaces as UTF-8.
std::filesystem::path to_path(std::string_view text);
std::string to_text(const std::filesystem::path& path);

/// The path in an environment variable, empty if it is not set.
std::filesystem::path environment_path(const char* name);

/// Where this user's programs keep their caches; empty if there is no such place.
std::filesystem::path user_cache_folder();
/// The same for their settings.
std::filesystem::path user_settings_folder();

/// Creates a folder that only this user can enter, unless it exists.
std::error_code create_private_folder(const std::filesystem::path& folder);

/// A file's bytes, or nothing if it cannot be read or if anyone but this user or an administrator can have written it.
std::optional<std::string> read_trusted_file(const std::filesystem::path& path);

/// Writes `temporary`, which must not exist, and renames it to `path`, so that readers see the whole file or none.
/// On failure removes what it wrote and returns the reason.
std::error_code write_atomically(const std::filesystem::path& path, const std::filesystem::path& temporary,
                                 std::string_view bytes);

}  // namespace warpfit::runtime
