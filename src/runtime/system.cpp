#include "runtime/system.hpp"

#include <cerrno>
#include <clocale>
#include <cstddef>
#include <cstdlib>

#include "core/errors.hpp"

#ifdef _WIN32
#include <windows.h>

#include <fstream>
#include <iterator>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace warpfit::runtime {

namespace fs = std::filesystem;

#ifdef _WIN32

namespace {

std::error_code last_error() { return {static_cast<int>(GetLastError()), std::system_category()}; }

// A new folder inherits its parent's access list, which under the user's profile admits the user alone.
std::error_code create_one_private_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directory(folder, error);
  return error;
}

std::error_code write_new_file(const fs::path& path, std::string_view bytes) {
  HANDLE file = CreateFileW(path.c_str(), GENERIC_WRITE, 0, nullptr, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (file == INVALID_HANDLE_VALUE) return last_error();
  std::error_code error;
  DWORD written = 0;
  if (!WriteFile(file, bytes.data(), static_cast<DWORD>(bytes.size()), &written, nullptr)) error = last_error();
  if (!CloseHandle(file) && !error) error = last_error();
  return error;
}

}  // namespace

Library Library::open(const std::string& name) {
  fs::path path = to_path(name);
  const bool is_path = path.has_parent_path();
  if (is_path) path = fs::absolute(path);
  HMODULE handle = LoadLibraryExW(path.c_str(), nullptr, is_path ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
  if (handle == nullptr) core::fail(Error::Kind::unavailable, name, ": ", last_error().message());
  return Library(handle);
}

bool Library::is_loaded(const std::string& name) { return GetModuleHandleW(to_path(name).c_str()) != nullptr; }

void* Library::address_of(const char* symbol) const {
  const FARPROC address = GetProcAddress(static_cast<HMODULE>(handle_), symbol);
  if (address == nullptr) core::fail(Error::Kind::unavailable, path(), " has no ", symbol);
  return reinterpret_cast<void*>(address);
}

std::string Library::path() const {
  std::wstring name(32768, L'\0');
  name.resize(GetModuleFileNameW(static_cast<HMODULE>(handle_), name.data(), static_cast<DWORD>(name.size())));
  return to_text(name);
}

std::string driver_file_name() { return "nvcuda.dll"; }
std::string nvrtc_file_name(int major) { return core::concat("nvrtc64_", major, "0_0.dll"); }
std::string nvrtc_builtins_file_name(int major, int minor) {
  return core::concat("nvrtc-builtins64_", major, minor, ".dll");
}

fs::path environment_path(const char* name) {
  const wchar_t* value = _wgetenv(fs::path(name).c_str());
  return value == nullptr ? L"" : value;
}

fs::path user_cache_folder() { return environment_path("LOCALAPPDATA"); }
fs::path user_settings_folder() { return environment_path("APPDATA"); }

// Who can write here is left to the folder's access list.
std::optional<std::string> read_trusted_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

// Windows has no such handle.
void* thread_locale() { return nullptr; }
void set_thread_locale(void*) {}

#else

namespace {

std::error_code last_error() { return {errno, std::generic_category()}; }

fs::path user_folder(const char* variable, const char* in_home) {
  if (fs::path folder = environment_path(variable); folder.is_absolute()) return folder;
  const fs::path home = environment_path("HOME");
  return home.empty() ? home : home / in_home;
}

std::error_code create_one_private_folder(const fs::path& folder) {
  return mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST ? std::error_code() : last_error();
}

// Files are readable by all, so that opening up the folder is enough to share a precompiled cache.
std::error_code write_new_file(const fs::path& path, std::string_view bytes) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0) return last_error();
  std::error_code error;
  while (!bytes.empty() && !error) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno != EINTR) {
      error = last_error();
    }
  }
  if (close(file) != 0 && !error) error = last_error();
  return error;
}

std::optional<std::string> read_if_trusted(int file) {
  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  if ((status.st_uid != geteuid() && status.st_uid != 0) || (status.st_mode & S_IWOTH) != 0) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file, bytes.data() + done, bytes.size() - done);
    if (count <= 0) return std::nullopt;
    done += static_cast<std::size_t>(count);
  }
  return bytes;
}

}  // namespace

Library Library::open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr) core::fail(Error::Kind::unavailable, dlerror());
  return Library(handle);
}

bool Library::is_loaded(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

void* Library::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) core::fail(Error::Kind::unavailable, path(), " has no ", symbol);
  return address;
}

std::string Library::path() const {
  const link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) core::fail(Error::Kind::unavailable, dlerror());
  return map->l_name;
}

std::string driver_file_name() { return "libcuda.so.1"; }
std::string nvrtc_file_name(int major) { return core::concat("libnvrtc.so.", major); }
std::string nvrtc_builtins_file_name(int major, int minor) {
  return core::concat("libnvrtc-builtins.so.", major, ".", minor);
}

fs::path environment_path(const char* name) { return environment(name); }

fs::path user_cache_folder() { return user_folder("XDG_CACHE_HOME", ".cache"); }
fs::path user_settings_folder() { return user_folder("XDG_CONFIG_HOME", ".config"); }

std::optional<std::string> read_trusted_file(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // Opening a pipe would block.
  if (file < 0) return std::nullopt;
  std::optional<std::string> bytes = read_if_trusted(file);
  close(file);
  return bytes;
}

void* thread_locale() { return uselocale(nullptr); }
void set_thread_locale(void* locale) { uselocale(static_cast<locale_t>(locale)); }

#endif

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path to_path(std::string_view text) { return std::u8string(text.begin(), text.end()); }

std::string to_text(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

std::error_code create_private_folder(const fs::path& folder) {
  const fs::path named = folder.has_filename() ? folder : folder.parent_path();  // Without a trailing separator.
  std::error_code error;
  if (named.has_parent_path()) fs::create_directories(named.parent_path(), error);
  return error ? error : create_one_private_folder(named);
}

std::error_code write_atomically(const fs::path& path, const fs::path& temporary, std::string_view bytes) {
  std::error_code error = write_new_file(temporary, bytes);
  if (!error) fs::rename(temporary, path, error);
  if (error) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
  }
  return error;
}

}  // namespace warpfit::runtime
