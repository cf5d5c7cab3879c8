// The public interface and the runtime behind it, on emulated GPUs.
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <new>
#include <thread>
#include <vector>

#include "attention/problem.hpp"
#include "emulated.hpp"
#include "runtime/execute.hpp"
#include "warpfit/warpfit.hpp"

namespace {
thread_local int allocations = 0;
thread_local int allocations_before_launch = -1;
}  // namespace

// NOLINTBEGIN(cppcoreguidelines-no-malloc): these stand beneath `new`.
void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes == 0 ? 1 : bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)

namespace warpfit {
namespace {

using testing::fails_with;
using testing::is_rejected_with;

constexpr int tokens = 2;
constexpr int head_size = 32;
constexpr std::uint16_t one = 0x3c00;  // In float16.
constexpr std::uint16_t two = 0x4000;
constexpr std::uint16_t three = 0x4200;

// Equal scores, and values of 1 and 3, so that every output is 2.
struct alignas(256) Memory {
  Memory() {
    std::fill_n(v.begin(), head_size, one);
    std::fill_n(v.begin() + head_size, head_size, three);
  }

  std::array<std::byte, 256> workspace{};
  std::array<std::uint16_t, std::size_t{tokens} * head_size> zeros{}, v{}, out{};
  std::array<bool, tokens> mask{true, true};
  std::array<int, 3> cu_seqlens{0, 1, tokens};
};

class Launching : public testing::EmulatorTest {
 protected:
  AttentionTensors place(Memory& memory, int ordinal) {
    admit(&memory, sizeof(memory), ordinal);
    const auto view = [&](const auto& array) {
      return Tensor::contiguous(array.data(), DataType::float16, device(ordinal), {1, tokens, 1, head_size});
    };
    return {.q = view(memory.zeros), .k = view(memory.zeros), .v = view(memory.v), .out = view(memory.out)};
  }

  [[nodiscard]] CUcontext current_context() const {
    CUcontext context = nullptr;
    EXPECT_EQ(driver.cuCtxGetCurrent(&context), CUDA_SUCCESS);
    return context;
  }

  [[nodiscard]] CUstream new_stream(int ordinal) const {
    decltype(&cuStreamCreate) create = nullptr;
    library.bind(create, "cuStreamCreate");
    CUcontext context = runtime::gpu(device(ordinal).index).primary_context();
    CUstream stream = nullptr;
    EXPECT_EQ(driver.cuCtxPushCurrent_v2(context), CUDA_SUCCESS);
    EXPECT_EQ(create(&stream, 0), CUDA_SUCCESS);
    EXPECT_EQ(driver.cuCtxPopCurrent_v2(&context), CUDA_SUCCESS);
    return stream;
  }

  Memory memory;
};

TEST_F(Launching, AllocatesNothingOncePrepared) {
  for (const int ordinal : {t4, h100}) {
    memory.out = {};
    const AttentionTensors tensors = place(memory, ordinal);
    prepare(tensors);
    EXPECT_THAT(memory.out, ::testing::Each(0));

    // The emulator allocates as it runs a kernel, so the count stops where it takes over.
    observe_launches([](const char*, int, const char*, int, int, int) { allocations_before_launch = allocations; });
    allocations = 0;
    allocations_before_launch = -1;
    attention(tensors);
    observe_launches(nullptr);
    EXPECT_EQ(allocations_before_launch, 0) << "on device " << ordinal;
    EXPECT_THAT(memory.out, ::testing::Each(two));
  }
}

TEST_F(Launching, TakesATuningRecordWithoutAllocating) {
  const AttentionTensors tensors = place(memory, t4);
  const attn::Problem problem = attn::check(tensors, {});
  const runtime::DeviceInfo& gpu = runtime::gpu(device(t4).index).current_fit().device;
  const auto candidates = runtime::find_candidates(runtime::planner_of(problem, gpu), gpu);
  const runtime::Plan& untuned = candidates.at(0).plan;
  const runtime::Plan& chosen = candidates.at(1).plan;
  ASSERT_NE(runtime::fingerprint(untuned).text(), runtime::fingerprint(chosen).text());

  const testing::TemporaryFolder folder;
  const auto path = folder.path() / "tuning.txt";
  const std::string text = runtime::text_with_record(
      path, {.problem = std::string(describe(problem).text()),
             .gpu = std::string(runtime::tuning_name(gpu).text()),
             .choice = candidates.at(1).choice,
             .plans = core::concat(runtime::fingerprint(untuned).text(), " -> ", runtime::fingerprint(chosen).text()),
             .time = "2.0 -> 1.0 us"});
  std::ofstream(path) << text;
  setenv("WARPFIT_TUNING", path.c_str(), 1);
  runtime::reload_tuning_file();

  static std::pair<int, int> launched;
  prepare(tensors);
  observe_launches([](const char*, int, const char*, int threads, int, int shared_bytes) {
    allocations_before_launch = allocations;
    launched = {threads, shared_bytes};
  });
  allocations = 0;
  attention(tensors);
  observe_launches(nullptr);
  EXPECT_EQ(allocations_before_launch, 0);
  EXPECT_EQ(launched, std::pair(chosen.launches.back().kernel.threads, chosen.launches.back().shared_bytes));
  EXPECT_THAT(memory.out, ::testing::Each(two));

  setenv("WARPFIT_TUNING", "off", 1);
  runtime::reload_tuning_file();
}

TEST_F(Launching, ReportsAFaultOnceAndOnItsOwnDevice) {
  const auto view = [&](const auto& array) {
    return Tensor::contiguous(array.data(), DataType::float16, device(t4), {tokens, 1, head_size});
  };
  admit(&memory, sizeof(memory), t4);
  const AttentionTensors tensors{view(memory.zeros), view(memory.zeros), view(memory.v), view(memory.out)};
  const Tensor offsets = Tensor::contiguous(memory.cu_seqlens.data(), DataType::int32, device(t4), {3});
  const PackedSequences sequences{.cu_seqlens_q = offsets, .cu_seqlens_k = offsets};
  const Execution execution{.workspace = memory.workspace.data(),
                            .workspace_bytes = workspace_bytes(tensors, sequences, {})};
  ASSERT_LE(execution.workspace_bytes, memory.workspace.size());
  prepare(tensors, sequences, {}, execution);

  memory.cu_seqlens[2] = tokens + 1;
  attention_varlen(tensors, sequences, {}, execution);
  check(device(h100));
  EXPECT_THAT([&] { check(device(t4)); }, fails_with(Error::Kind::device, "cu_seqlens_q[2]"));
  EXPECT_EQ(current_context(), nullptr);

  memory.cu_seqlens[2] = tokens;
  attention_varlen(tensors, sequences, {}, execution);
  check(device(t4));
  EXPECT_EQ(memory.out, memory.v);  // Each token sees only itself.
  EXPECT_THAT([&] { attention_varlen(tensors, sequences, {.layout = Layout::bhsd}, execution); },
              is_rejected_with("neither a layout nor a mask"));
}

TEST_F(Launching, ServesManyThreadsThatHaveNoContext) {
  std::array<Memory, 8> memories;
  std::vector<AttentionTensors> calls;
  calls.reserve(memories.size());
  for (Memory& own : memories) calls.push_back(place(own, calls.size() % 2 == 0 ? t4 : h100));
  std::vector<std::jthread> threads;
  threads.reserve(calls.size());
  for (const AttentionTensors& tensors : calls) {
    threads.emplace_back([&] {
      for (int round = 0; round < 5; ++round) attention(tensors);
      EXPECT_EQ(current_context(), nullptr);
    });
  }
  threads.clear();
  for (const Memory& own : memories) EXPECT_THAT(own.out, ::testing::Each(two));
}

TEST_F(Launching, LeavesAnotherDeviceCurrent) {
  const AttentionTensors tensors = place(memory, t4);
  CUcontext other = runtime::gpu(device(h100).index).primary_context();
  ASSERT_EQ(driver.cuCtxPushCurrent_v2(other), CUDA_SUCCESS);
  for (CUstream stream : {CUstream{}, CU_STREAM_PER_THREAD, new_stream(t4)}) {
    memory.out = {};
    attention(tensors, {}, {.stream = stream});
    EXPECT_THAT(memory.out, ::testing::Each(two));
    EXPECT_EQ(current_context(), other);
  }
  ASSERT_EQ(driver.cuCtxPopCurrent_v2(&other), CUDA_SUCCESS);
}

TEST_F(Launching, RefusesAStreamOfAnotherDevice) {
  const AttentionTensors tensors = place(memory, t4);
  EXPECT_THAT([&] { attention(tensors, {}, {.stream = new_stream(h100)}); },
              is_rejected_with("the stream belongs to another device"));
  EXPECT_EQ(current_context(), nullptr);
  EXPECT_THAT(memory.out, ::testing::Each(0));
}

TEST_F(Launching, ChecksTheWorkspace) {
  const AttentionTensors tensors = place(memory, t4);
  const AttentionOptions options{
      .mask = Tensor::contiguous(memory.mask.data(), DataType::boolean, device(t4), {1, 1, 1, tokens})};
  const std::size_t needed = workspace_bytes(tensors, options);
  ASSERT_GT(needed, 0U);
  const auto call = [&](std::byte* workspace, std::size_t bytes) {
    attention(tensors, options, {.workspace = workspace, .workspace_bytes = bytes});
  };
  EXPECT_THAT([&] { call(nullptr, needed); }, is_rejected_with("the workspace has 0 bytes"));
  EXPECT_THAT([&] { call(memory.workspace.data(), needed - 1); }, is_rejected_with("workspace_bytes()"));
  EXPECT_THAT([&] { call(memory.workspace.data() + 16, needed); }, is_rejected_with("multiple of 256"));
}

TEST_F(Launching, MakesDoWithoutAWorkspaceThatOnlyBuysSpeed) {
  constexpr int keys = 4096;
  std::vector<std::uint16_t> ones(std::size_t{keys} * head_size, one);
  admit(ones.data(), ones.size() * sizeof(one), t4);
  AttentionTensors tensors = place(memory, t4);
  tensors.k = tensors.v = Tensor::contiguous(ones.data(), DataType::float16, device(t4), {1, keys, 1, head_size});
  ASSERT_GT(workspace_bytes(tensors), 0U);
  ::testing::internal::CaptureStderr();
  attention(tensors);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), ::testing::HasSubstr("a slower plan for lack of workspace"));
  EXPECT_THAT(memory.out, ::testing::Each(one));
}

TEST_F(Launching, HoldsALaunchToTheImitatedLimits) {
  runtime::Gpu& gpu = runtime::gpu(device(h100).index);
  const runtime::Fit fit = runtime::fit(runtime::find_profile("t4").device, gpu.info(), runtime::Nvrtc(library).info());
  const runtime::Launch planned = plan(attn::check(place(memory, h100), {}), fit.device, {}).launches.front();
  runtime::Stream stream(gpu, fit, nullptr);
  const auto refused = [&](auto change, const char* words) {
    runtime::Launch launch = planned;
    change(launch);
    EXPECT_THAT([&] { stream.launch(launch, nullptr); }, fails_with(Error::Kind::device, words));
  };
  refused([](runtime::Launch& launch) { launch.shared_bytes = 70144; }, "70144 bytes of shared memory");
  refused([](runtime::Launch& launch) { launch.blocks = 1LL << 32; }, "4294967296 blocks");
  refused([](runtime::Launch& launch) { launch.kernel.threads = 2048; }, "2048 threads");
}

TEST_F(Launching, RefusesAGpuOlderThanTuring) {
  driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute attribute, CUdevice) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 7 : 0;
    return CUDA_SUCCESS;
  };
  const runtime::Compiler compiler{runtime::Nvrtc(library)};
  EXPECT_THAT([&] { runtime::Gpu(driver, compiler, t4, 0); }, fails_with(Error::Kind::unavailable, "is sm_70"));
}

TEST_F(Launching, RefusesAnNvrtcNewerThanTheDriver) {
  driver.version = 12040;
  const runtime::Compiler compiler{runtime::Nvrtc(library)};
  runtime::Gpu gpu(driver, compiler, t4, 0);
  EXPECT_THAT([&] { gpu.current_fit(); }, fails_with(Error::Kind::unavailable, "the NVIDIA driver supports CUDA 12.4"));
}

TEST_F(Launching, RecoversFromALackOfMemory) {
  const runtime::Compiler compiler{runtime::Nvrtc(library)};
  runtime::Gpu gpu(driver, compiler, t4, 0);
  const attn::Problem problem = attn::check(place(memory, t4), {});
  const auto call = [&] {
    runtime::Stream stream(gpu, gpu.current_fit(), nullptr);
    launch(problem, plan(problem, stream.device(), {}), stream, nullptr);
  };
  const auto load = driver.cuModuleLoadData;
  driver.cuModuleLoadData = [](CUmodule*, const void*) { return CUDA_ERROR_OUT_OF_MEMORY; };
  EXPECT_THAT(call, fails_with(Error::Kind::out_of_memory, "loading attention_forward_portable"));
  EXPECT_EQ(current_context(), nullptr);

  driver.cuModuleLoadData = load;
  call();
  EXPECT_THAT(memory.out, ::testing::Each(two));
}

}  // namespace
}  // namespace warpfit
