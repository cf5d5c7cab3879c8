// What an operation may do on the GPU: enqueue work on the caller's stream. Only `synchronize` waits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/base.hpp"
#include "kernels/fault.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"

struct CUctx_st;
struct CUstream_st;

namespace warpfit::runtime {

/// A five-dimensional tensor and the box that TMA copies from it, innermost dimension first.
struct TensorMapShape {
  const void* data = nullptr;
  int element_bytes = 2;
  std::array<std::uint64_t, 5> sizes{};
  std::array<std::uint64_t, 4> stride_bytes{};  // Of all but the innermost dimension.
  std::array<std::uint32_t, 5> box{};
  int swizzle_bytes = 128;  // 32, 64 or 128, or 16 for none.
};

class Gpu;
struct Fit;

/// While one exists, the stream's own context is current on this thread.
class Stream {
 public:
  /// `handle` is a CUstream. Throws an Error if it belongs to another device. The kernels of `planned`, which must
  /// outlive this, are compiled all at once when the first is needed.
  Stream(Gpu& gpu, const Fit& fit, void* handle, std::span<const Launch> planned = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  /// The device that the plan was made for.
  [[nodiscard]] const DeviceInfo& device() const;

  /// Compiles and loads the kernel, so that launching it neither compiles nor allocates.
  void prepare(const Launch& launch);

  /// Compiles and loads the kernel on first use. `arguments` is its one parameter.
  void launch(const Launch& launch, const void* arguments);

  /// Writes zeros to `bytes` bytes, a multiple of 4.
  void clear(void* data, std::size_t bytes);

  [[nodiscard]] TensorMap encode(const TensorMapShape& shape) const;

  /// What a kernel passes to `tile::report`.
  [[nodiscard]] FaultWord* fault_word();

  /// Throws, once, a fault that a kernel in this context has reported.
  void raise_fault() const;

  /// For `warpfit::check` alone.
  void synchronize() const;

  /// Gives the thread back the context that it had. The destructor does so too, but cannot report a failure.
  void close();

 private:
  explicit Stream(Gpu& gpu, const Fit& fit) : gpu_(gpu), fit_(fit) {}
  [[nodiscard]] bool context_is_of_gpu() const;
  void push(CUctx_st* context);

  Gpu& gpu_;
  const Fit& fit_;
  std::span<const Launch> planned_;
  CUstream_st* handle_ = nullptr;
  std::uint64_t context_id_ = 0;
  bool pushed_ = false;
};

}  // namespace warpfit::runtime
