#include "runtime/gpu.hpp"

#include <cstddef>
#include <functional>
#include <future>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "core/errors.hpp"

namespace warpfit::runtime {
namespace {

constexpr int turing = 75;

DeviceInfo read_info(const Driver& driver, CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, which, device), "reading the GPU's limits");
    return value;
  };
  std::array<char, 256> name{};
  driver.check(driver.cuDeviceGetName(name.data(), static_cast<int>(name.size()) - 1, device),
               "reading the GPU's name");
  const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (capability < turing) {
    core::fail(Error::Kind::unavailable, name.data(), " is sm_", capability, ", and the kernels need Turing (sm_",
               turing, ") or newer; use another GPU, or CPU tensors");
  }
  return {.name = name.data(),
          .capability = capability,
          .features = features_of(capability),
          .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .shared_bytes_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
          .reserved_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK),
          .threads_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
          .threads_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
          .registers_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
          .max_blocks = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
          .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
}

}  // namespace

Gpu::Gpu(const Driver& driver, const Compiler& compiler, int ordinal, int index)
    : driver_(driver), compiler_(compiler), index_(index) {
  driver.check(driver.cuDeviceGet(&handle_, ordinal), "finding the GPU");
  info_ = read_info(driver, handle_);
}

const Fit& Gpu::current_fit() {
  const Profile* profile = current_profile();
  const std::size_t slot = profile == nullptr ? profile_count : static_cast<std::size_t>(profile - profiles().data());
  return fits_.at(slot).get([&] {
    const CompilerInfo compiler = compiler_.info();
    if (compiler.version / 1000 > driver_.version / 1000) {
      core::fail(Error::Kind::unavailable, "the NVIDIA driver supports CUDA ", version_text(driver_.version),
                 ", and cannot load kernels from NVRTC ", version_text(compiler.version),
                 "; update the driver, or name an older NVRTC in WARPFIT_NVRTC");
    }
    return fit(profile == nullptr ? info_ : profile->device, info_, compiler);
  });
}

CUcontext Gpu::primary_context() {
  return primary_context_.get([&] {
    CUcontext context = nullptr;
    driver_.check(driver_.cuDevicePrimaryCtxRetain(&context, handle_), "opening the GPU");
    return context;
  });
}

CUfunction Gpu::function(const Launch& launch, const Fit& fit, std::uint64_t context_id,
                         std::span<const Launch> planned) {
  Entry& found = entry({launch.kernel, &fit, context_id});
  CUfunction function = found.function.get([&] {
    std::vector<std::future<void>> compiling;  // Awaited at the end. One that fails will fail again in its own turn.
    for (const Launch& each : planned) {
      Entry* other = &entry({each.kernel, &fit, context_id});
      if (other == &found || other->image.peek() != nullptr) continue;
      compiling.push_back(std::async([this, other] { image(*other); }));
    }
    return load(found);
  });
  if (launch.shared_bytes > found.shared_bytes.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(writer_);
    const int bytes = max(launch.shared_bytes, found.shared_bytes.load());
    driver_.check(driver_.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
                  "allowing a kernel its shared memory");
    found.shared_bytes.store(bytes, std::memory_order_release);
  }
  return function;
}

FaultWord* Gpu::mapped_fault_word(std::uint64_t context_id) const {
  const MappedWord* mapped = newest_fault_word_.load(std::memory_order_acquire);
  while (mapped != nullptr && mapped->context_id != context_id) mapped = mapped->next;
  return mapped == nullptr ? nullptr : mapped->word;
}

// Addresses are unified in every 64-bit process, so the host's pointer serves the device too.
FaultWord* Gpu::fault_word(std::uint64_t context_id) {
  if (FaultWord* word = mapped_fault_word(context_id)) return word;
  const std::scoped_lock lock(writer_);
  if (FaultWord* word = mapped_fault_word(context_id)) return word;
  void* memory = nullptr;
  const auto map = [&] { return driver_.cuMemHostAlloc(&memory, sizeof(FaultWord), CU_MEMHOSTALLOC_DEVICEMAP); };
  driver_.check(driver_.despite_capture(map), "mapping host memory for reports of faults");
  fault_words_.push_front({new (memory) FaultWord(), context_id, newest_fault_word_.load()});
  newest_fault_word_.store(&fault_words_.front(), std::memory_order_release);
  return fault_words_.front().word;
}

Gpu::Entry& Gpu::entry(const Key& key) {
  const auto& config = key.kernel.config_bytes;
  const std::size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(config.data()), config.size()});
  std::atomic<Entry*>& chain = chains_.at(hash % chains_.size());
  const auto find = [&] {
    Entry* entry = chain.load(std::memory_order_acquire);
    while (entry != nullptr && entry->key != key) entry = entry->next;
    return entry;
  };
  if (Entry* found = find()) return *found;

  const std::scoped_lock lock(writer_);
  if (Entry* found = find()) return *found;
  Entry& added = entries_.emplace_front(key, chain.load());
  chain.store(&added, std::memory_order_release);
  return added;
}

const std::string& Gpu::image(Entry& entry) const {
  return entry.image.get([&] { return compiler_.image(entry.key.kernel, entry.key.fit->target); });
}

// Modules are never unloaded: a captured graph may launch them at any later time.
CUfunction Gpu::load(Entry& entry) const {
  const std::string name(entry.key.kernel.source->name);
  const std::string& bytes = image(entry);
  CUfunction function = nullptr;
  const CUresult result = driver_.despite_capture([&] {
    CUmodule module = nullptr;
    const CUresult loaded = driver_.cuModuleLoadData(&module, bytes.data());
    return loaded == CUDA_SUCCESS ? driver_.cuModuleGetFunction(&function, module, name.c_str()) : loaded;
  });
  driver_.check(result, core::concat("loading ", name, " for ", entry.key.fit->target.name()));
  return function;
}

}  // namespace warpfit::runtime
