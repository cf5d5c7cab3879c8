#include "runtime/stream.hpp"

#include <bit>
#include <string_view>

#include "core/errors.hpp"
#include "runtime/fault.hpp"
#include "runtime/gpu.hpp"

namespace warpfit::runtime {
namespace {

constexpr int first_driver_to_capture_early_starts = 12030;

// The default streams stand for those of whichever context is current.
bool has_own_context(CUstream stream) {
  return stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD;
}

CUtensorMapDataType unsigned_type_of(int bytes) {
  switch (bytes) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: core::fail(Error::Kind::device, "a tensor map cannot have elements of ", bytes, " bytes");
  }
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  switch (bytes) {
    case 16: return CU_TENSOR_MAP_SWIZZLE_NONE;
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: core::fail(Error::Kind::device, "a tensor map cannot have a swizzle of ", bytes, " bytes");
  }
}

}  // namespace

// Delegating completes the object, so the destructor restores the context if the rest throws.
Stream::Stream(Gpu& gpu, const Fit& fit, void* handle, std::span<const Launch> planned) : Stream(gpu, fit) {
  const Driver& driver = gpu.driver();
  planned_ = planned;
  handle_ = static_cast<CUstream>(handle);
  CUcontext context = nullptr;
  driver.check(driver.cuCtxGetCurrent(&context), "reading the current context");

  if (has_own_context(handle_)) {
    CUcontext current = context;
    driver.check(driver.cuStreamGetCtx(handle_, &context), "finding the stream's context");
    if (context != current) push(context);
    if (!context_is_of_gpu()) {
      core::fail(Error::Kind::invalid_argument, "the tensors are on ", Device::cuda(gpu.index()),
                 " and the stream belongs to another device; pass a stream of the tensors' device");
    }
  } else if (context == nullptr || !context_is_of_gpu()) {
    context = gpu.primary_context();
    push(context);
  }

  unsigned long long id = 0;
  driver.check(driver.cuCtxGetId(context, &id), "identifying the context");
  context_id_ = id;
}

Stream::~Stream() {
  CUcontext popped = nullptr;
  if (pushed_) gpu_.driver().cuCtxPopCurrent_v2(&popped);  // An earlier error is on its way to the caller.
}

void Stream::close() {
  if (!pushed_) return;
  pushed_ = false;
  CUcontext popped = nullptr;
  gpu_.driver().check(gpu_.driver().cuCtxPopCurrent_v2(&popped), "restoring the current context");
}

void Stream::push(CUcontext context) {
  gpu_.driver().check(gpu_.driver().cuCtxPushCurrent_v2(context), "entering the stream's context");
  pushed_ = true;
}

bool Stream::context_is_of_gpu() const {
  CUdevice device = 0;
  gpu_.driver().check(gpu_.driver().cuCtxGetDevice(&device), "reading the current device");
  return device == gpu_.handle();
}

const DeviceInfo& Stream::device() const { return fit_.device; }

void Stream::prepare(const Launch& launch) {
  check_limits(launch, fit_.device);
  gpu_.function(launch, fit_, context_id_, planned_);
  gpu_.fault_word(context_id_);
}

void Stream::launch(const Launch& launch, const void* arguments) {
  check_limits(launch, fit_.device);
  CUfunction function = gpu_.function(launch, fit_, context_id_, planned_);
  void* parameter = const_cast<void*>(arguments);  // NOLINT(cppcoreguidelines-pro-type-const-cast): it is only read.
  CUlaunchAttribute early_start{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early_start.value.programmaticStreamSerializationAllowed = 1;
  const bool starts_early = launch.kernel.source->starts_early && fit_.target.features.has(Feature::tensor_copy) &&
                            gpu_.driver().version >= first_driver_to_capture_early_starts;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(launch.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(launch.kernel.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
                              .hStream = handle_,
                              .attrs = &early_start,
                              .numAttrs = starts_early ? 1U : 0U};
  const CUresult result = gpu_.driver().cuLaunchKernelEx(&config, function, &parameter, nullptr);
  if (result != CUDA_SUCCESS) gpu_.driver().fail(result, core::concat("launching ", launch.kernel.source->name));
}

void Stream::clear(void* data, std::size_t bytes) {
  if (bytes == 0) return;
  const Driver& driver = gpu_.driver();
  driver.check(driver.cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(data), 0, bytes / 4, handle_), "clearing memory");
}

FaultWord* Stream::fault_word() { return gpu_.fault_word(context_id_); }

void Stream::raise_fault() const {
  if (FaultWord* word = gpu_.mapped_fault_word(context_id_)) raise_if_set(*word, Device::cuda(gpu_.index()));
}

void Stream::synchronize() const {
  gpu_.driver().check(gpu_.driver().cuStreamSynchronize(handle_), "waiting for the GPU");
}

TensorMap Stream::encode(const TensorMapShape& shape) const {
  constexpr std::array<cuuint32_t, 5> element_steps{1, 1, 1, 1, 1};
  void* data = const_cast<void*>(shape.data);  // NOLINT(cppcoreguidelines-pro-type-const-cast): it is only recorded.
  alignas(128) CUtensorMap encoded;
  const Driver& driver = gpu_.driver();
  driver.check(
      driver.cuTensorMapEncodeTiled(&encoded, unsigned_type_of(shape.element_bytes), 5, data, shape.sizes.data(),
                                    shape.stride_bytes.data(), shape.box.data(), element_steps.data(),
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(shape.swizzle_bytes),
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a tensor to TMA");
  return std::bit_cast<TensorMap>(encoded);
}

}  // namespace warpfit::runtime
