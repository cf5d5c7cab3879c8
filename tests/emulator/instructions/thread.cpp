// Barriers, exchanges between lanes, and the block's pool of registers.
#include "kernels/ptx/thread.cuh"

#include <cstring>

#include "kernels/ptx/cluster.cuh"
#include "machine/block.hpp"

namespace warpfit::emulator {
namespace {

/// As on a GPU, a warp arrives as a whole and counts as 32 threads.
void reach_barrier(const char* instruction, int name, int threads, bool wait) {
  Block& block = Block::current();
  Warp& warp = block.warp();
  block.meet(warp.team, instruction, [&] {
    NamedBarrier& barrier = block.named_barriers[name == 0 ? 0 : name + 16 * block.member()];
    const uint32_t bit = 1U << block.warp_index();
    if (barrier.arrivals != 0 && barrier.threads != threads) {
      fail(instruction, " gives barrier ", name, " ", threads, " threads, and another warp gave it ", barrier.threads);
    }
    if ((barrier.arrived & bit) != 0) fail(instruction, " reaches barrier ", name, " again before it has opened");
    barrier.threads = threads;
    ++barrier.arrivals;
    barrier.arrived |= bit;
    if (wait) barrier.waiting |= bit;
    warp.at_barrier = wait;
    block.release(barrier.clock);
    block.try_open(barrier);
  });
  block.wait_until({instruction, name}, [&] { return !warp.at_barrier; });
}

void refuse_in_cluster(const char* instruction) {
  if (Block::current().grid.cluster_blocks > 1) fail(instruction, " is not emulated in a cluster");
}

void reach_named_barrier(const char* instruction, int name, int threads, bool wait) {
  if (name < 1 || name > 15) fail(instruction, " names barrier ", name, "; it must be 1 to 15");
  if (threads <= 0 || threads % warp_size != 0) fail(instruction, " counts ", threads, " threads, not whole warps");
  reach_barrier(instruction, name, threads, wait);
}

}  // namespace

void shuffle(void* value, int bytes, int source_lane) {
  struct Operands {
    uint64_t given;
    uint64_t taken;
    int source;
  } mine{0, 0, source_lane & (warp_size - 1)};
  std::memcpy(&mine.given, value, bytes);
  Block& block = Block::current();
  block.collective(block.warp().team, "shuffle", mine, [](Members<Operands> lanes) {
    for (int lane = 0; lane < warp_size; ++lane) lanes[lane].taken = lanes[lanes[lane].source].given;
  });
  std::memcpy(value, &mine.taken, bytes);
}

void shrink_registers(int count) {
  Block& block = Block::current();
  Warpgroup& warpgroup = block.warpgroup();
  block.collective(warpgroup.team, "shrink_registers", count, [&](Members<int> /*counts*/) {
    if (count > warpgroup.registers) fail("shrink_registers asks for ", count, " and has ", warpgroup.registers);
    block.spare_registers += warpgroup.registers - count;
    warpgroup.registers = count;
    block.wake_all();
  });
}

void grow_registers(int count) {
  Block& block = Block::current();
  Warpgroup& warpgroup = block.warpgroup();
  block.collective(warpgroup.team, "grow_registers", count, [&](Members<int> /*counts*/) {
    if (count < warpgroup.registers) fail("grow_registers asks for ", count, " and has ", warpgroup.registers);
  });
  block.wait_until({"grow_registers"}, [&] { return count - warpgroup.registers <= block.spare_registers; });
  block.spare_registers -= count - warpgroup.registers;  // The first thread to get here takes them for all.
  warpgroup.registers = count;
  block.meet(warpgroup.team, "grow_registers", [] {});
}

}  // namespace warpfit::emulator

namespace warpfit::ptx {

using emulator::Block;

int thread_index() { return Block::current().thread().index % Block::current().grid.threads; }
int block_index() { return Block::current().index + Block::current().member(); }
int block_count() { return Block::current().grid.blocks; }

void sync_warp() {
  Block& block = Block::current();
  block.meet(block.warp().team, "sync_warp", [] {});
}

void sync_block() {
  emulator::refuse_in_cluster("sync_block");
  emulator::reach_barrier("sync_block", 0, 0, true);
}

void sync_cluster() { emulator::reach_barrier("sync_cluster", 0, 0, true); }
void sync_named(int name, int threads) { emulator::reach_named_barrier("sync_named", name, threads, true); }
void arrive_named(int name, int threads) { emulator::reach_named_barrier("arrive_named", name, threads, false); }

uint32_t ballot(bool vote) {
  uint32_t mine = vote ? 1 : 0;
  Block& block = Block::current();
  block.collective(block.warp().team, "ballot", mine, [](emulator::Members<uint32_t> lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < warp_size; ++lane) votes |= lanes[lane] << lane;
    for (int lane = 0; lane < warp_size; ++lane) lanes[lane] = votes;
  });
  return mine;
}

bool elect_one() {
  bool elected = false;
  Block& block = Block::current();
  block.collective(block.warp().team, "elect_one", elected, [](emulator::Members<bool> lanes) { lanes[0] = true; });
  return elected;
}

}  // namespace warpfit::ptx
