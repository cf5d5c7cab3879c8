#include "runtime/disk_cache.hpp"

#include <algorithm>
#include <chrono>
#include <random>
#include <utility>
#include <vector>

#include "core/errors.hpp"
#include "core/hash.hpp"
#include "core/text.hpp"
#include "runtime/system.hpp"

namespace warpfit::runtime {
namespace {

namespace fs = std::filesystem;

// The folder may hold other people's files, so these are unmistakably ours.
constexpr std::string_view kernel_extension = ".warpfit-kernel";
constexpr std::string_view partial_extension = ".warpfit-partial";

constexpr std::uint32_t default_limit_mib = 1024;
constexpr std::size_t hash_digits = 16;

// A write takes milliseconds; the rest allows for the clock of a file server.
constexpr std::chrono::hours abandoned_after{1};

std::string hexadecimal(std::uint64_t number) { return std::string(core::hexadecimal(number).text()); }

// It need only catch accidents: `read_trusted_file` keeps other users out.
std::string hash_of(std::string_view bytes) { return hexadecimal(core::hash_of(bytes)); }

std::string unique_name() {
  std::random_device source;
  return hexadecimal(std::uniform_int_distribution<std::uint64_t>()(source));
}

std::string heading_of(std::string_view key) { return core::concat("\n", key.size(), "\n", key); }

struct File {
  fs::path path;
  fs::file_time_type used;
  std::uint64_t bytes;
};

// Other processes remove files meanwhile, so an error only skips one.
std::vector<File> list(const fs::path& folder, std::string_view extension) {
  std::vector<File> files;
  std::error_code listing;
  for (fs::directory_iterator entry(folder, listing); !listing && entry != fs::end(entry); entry.increment(listing)) {
    if (entry->path().extension() != extension) continue;
    std::error_code no_time;
    std::error_code no_size;
    File file{entry->path(), entry->last_write_time(no_time), entry->file_size(no_size)};
    if (!no_time && !no_size) files.push_back(std::move(file));
  }
  return files;
}

}  // namespace

DiskCache::DiskCache(fs::path folder, std::uint64_t limit_bytes)
    : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

DiskCache DiskCache::from_environment() {
  fs::path folder = environment_path("WARPFIT_CACHE_DIR");
  if (const fs::path parent = user_cache_folder(); folder.empty() && !parent.empty()) folder = parent / "warpfit";

  const std::string_view text = environment("WARPFIT_CACHE_MIB");
  const std::optional<std::uint32_t> mib = text.empty() ? default_limit_mib : core::parse_integer<std::uint32_t>(text);
  if (!mib) {
    core::fail(Error::Kind::invalid_argument, "WARPFIT_CACHE_MIB is \"", text, "\"; it must be a whole number of MiB");
  }
  return {folder, std::uint64_t{*mib} << 20U};
}

std::string DiskCache::kernel_file(std::string_view kernel, std::string_view key) {
  return core::concat(kernel, "-", hash_of(key), kernel_extension);
}

std::optional<std::string> DiskCache::read(const std::string& file, std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::optional<std::string> bytes = read_trusted_file(folder_ / file);
  if (!bytes || bytes->size() < hash_digits) return std::nullopt;
  const std::string_view body = std::string_view(*bytes).substr(hash_digits);
  const std::string heading = heading_of(key);
  if (!bytes->starts_with(hash_of(body)) || !body.starts_with(heading)) return std::nullopt;

  std::error_code ignored;  // A read-only cache evicts nothing, so it needs no record of use.
  fs::last_write_time(folder_ / file, fs::file_time_type::clock::now(), ignored);
  return std::string(body.substr(heading.size()));
}

std::error_code DiskCache::write(const std::string& file, std::string_view key, std::string_view value) const {
  const std::string body = core::concat(heading_of(key), value);
  if (folder_.empty()) return std::make_error_code(std::errc::no_such_file_or_directory);
  if (hash_digits + body.size() > limit_bytes_) return std::make_error_code(std::errc::file_too_large);
  if (const std::error_code error = create_private_folder(folder_)) return error;
  const fs::path temporary = folder_ / core::concat(unique_name(), partial_extension);
  const std::error_code error = write_atomically(folder_ / file, temporary, hash_of(body) + body);
  tidy();
  return error;
}

std::error_code DiskCache::probe() const {
  const std::string file = core::concat(unique_name(), partial_extension);
  std::error_code error = write(file, "", "");
  if (!error) fs::remove(folder_ / file, error);
  return error;
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage;
  for (const File& file : list(folder_, kernel_extension)) {
    ++usage.kernels;
    usage.bytes += file.bytes;
  }
  return usage;
}

void DiskCache::tidy() const {
  std::error_code ignored;  // Another process may be tidying too.
  for (const File& file : list(folder_, partial_extension)) {
    if (file.used < fs::file_time_type::clock::now() - abandoned_after) fs::remove(file.path, ignored);
  }

  std::vector<File> kernels = list(folder_, kernel_extension);
  std::sort(kernels.begin(), kernels.end(), [](const File& a, const File& b) { return a.used > b.used; });
  std::uint64_t bytes = 0;
  for (const File& file : kernels) {
    bytes += file.bytes;
    if (bytes > limit_bytes_) fs::remove(file.path, ignored);
  }
}

}  // namespace warpfit::runtime
