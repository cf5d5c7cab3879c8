// One GPU, and the kernels that have been loaded onto it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <forward_list>
#include <mutex>
#include <span>
#include <string>

#include "core/lazy.hpp"
#include "kernels/fault.hpp"
#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/plan.hpp"
#include "runtime/profiles.hpp"
#include "runtime/target.hpp"

namespace warpfit::runtime {

/// Thread-safe. Once a kernel is loaded, no method locks or allocates for it.
class Gpu {
 public:
  /// `ordinal` is the driver's number for the GPU and `index` the caller's. Throws an Error if it is older than Turing.
  Gpu(const Driver& driver, const Compiler& compiler, int ordinal, int index);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] CUdevice handle() const { return handle_; }
  [[nodiscard]] int index() const { return index_; }
  /// As the driver describes it, whatever the compiler and the profile.
  [[nodiscard]] const DeviceInfo& info() const { return info_; }

  /// How to plan and compile for this GPU, under the calling thread's profile.
  const Fit& current_fit();

  /// The context that the CUDA runtime, and so PyTorch, uses on this GPU.
  CUcontext primary_context();

  /// The launch's kernel in the current context, allowed the shared memory that the launch asks for. If it has to
  /// be compiled, so are those of `planned` meanwhile, each on a thread of its own.
  CUfunction function(const Launch& launch, const Fit& fit, std::uint64_t context_id, std::span<const Launch> planned);

  /// Where the current context's kernels report faults. The first call maps it.
  FaultWord* fault_word(std::uint64_t context_id);
  /// Null if it has not been mapped.
  [[nodiscard]] FaultWord* mapped_fault_word(std::uint64_t context_id) const;
  [[nodiscard]] bool has_fault_words() const { return newest_fault_word_.load(std::memory_order_acquire) != nullptr; }

 private:
  struct Key {
    Kernel kernel;
    const Fit* fit;
    std::uint64_t context_id;  // Unlike a context's address, never reused.

    friend bool operator==(const Key&, const Key&) = default;
  };

  struct Entry {
    Entry(const Key& its_key, Entry* its_next) : key(its_key), next(its_next) {}

    Key key;
    Entry* next;
    core::Lazy<std::string> image;  // Each has its own lock, so that different kernels compile at the same time.
    core::Lazy<CUfunction> function;
    std::atomic<int> shared_bytes = 0;  // What the function has been allowed so far.
  };

  struct MappedWord {
    FaultWord* word;  // The memory ends with its context, so it is read only while that is current.
    std::uint64_t context_id;
    const MappedWord* next;
  };

  Entry& entry(const Key& key);
  const std::string& image(Entry& entry) const;
  [[nodiscard]] CUfunction load(Entry& entry) const;

  const Driver& driver_;
  const Compiler& compiler_;
  int index_;
  CUdevice handle_ = 0;
  DeviceInfo info_;
  core::Lazy<CUcontext> primary_context_;
  std::array<core::Lazy<Fit>, profile_count + 1> fits_;  // The last is for no profile.

  // A hash table whose chains only grow, at their heads, so that readers need no lock.
  std::array<std::atomic<Entry*>, 256> chains_{};
  std::forward_list<Entry> entries_;
  std::atomic<const MappedWord*> newest_fault_word_ = nullptr;  // Another such chain.
  std::forward_list<MappedWord> fault_words_;
  std::mutex writer_;
};

}  // namespace warpfit::runtime
