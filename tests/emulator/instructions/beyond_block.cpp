// What reaches beyond a block: its cluster, the kernels around its own, and the wait for another GPU.
#include <chrono>

#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/launch_order.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/signal.cuh"
#include "kernels/ptx/tma.cuh"
#include "machine/block.hpp"

namespace warpfit::ptx {
namespace {

using emulator::Block;

SharedAddress in_member(const char* instruction, int member, SharedAddress address) {
  if (!Block::current().member_lives(member)) {
    emulator::fail(instruction, " reaches block ", member, " of the cluster, which has ended or does not exist");
  }
  return address % emulator::SharedMemory::window + member * emulator::SharedMemory::window;
}

}  // namespace

void await_kernel_ahead() {}
void admit_kernel_behind() {}

int peek(const int* address) {
  emulator::check_global("peek", address, sizeof(int), alignof(int));
  return *address;
}

void prefetch_global(const void* address, int bytes) {
  constexpr int chunk = 16;
  emulator::check_global("prefetch_global", address, bytes, chunk);
  emulator::check_global("prefetch_global", static_cast<const uint8_t*>(address) + bytes - chunk, chunk, chunk);
}

void barrier_arrive_in(int member, SharedAddress barrier) {
  barrier_arrive(in_member("barrier_arrive_in", member, barrier));
}

void multicast_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier, int members) {
  for (int member = 0; member < members; ++member) {
    copy_box(in_member("multicast_box", member, to), map, at, in_member("multicast_box", member, barrier));
  }
}

void fence_async_global() {}

uint64_t nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

void pause() { Block::current().pause(); }

}  // namespace warpfit::ptx
