// mbarriers and TMA. A copy lands only when a thread waits for a phase that lacks nothing else.
#include "kernels/ptx/tma.cuh"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/ptx/bulk.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/thread.cuh"
#include "machine/block.hpp"
#include "machine/tensor_map.hpp"

namespace warpfit::emulator {
namespace {

constexpr int barrier_bytes = 8;
constexpr int max_count = (1 << 20) - 1;  // Of a phase's arrivals, and of its bytes.
constexpr int chunk_bytes = SharedMemory::chunk_bytes;

/// Stands in a barrier's bytes beside its number, so that a barrier that was overwritten is noticed.
constexpr uint32_t barrier_mark = 0x7fba441e;

int64_t offset_of(SharedAddress address) { return int64_t{address} - SharedMemory::base; }

int find_barrier(Block& block, const Accessor& accessor, SharedAddress address) {
  Words<2> stored{};
  std::memcpy(&stored, block.shared.inspect(accessor, address, barrier_bytes), barrier_bytes);
  if (stored.word[0] != barrier_mark || stored.word[1] >= block.phase_barriers.size()) {
    fail(accessor.instruction, " finds no initialised barrier at shared offset ", offset_of(address));
  }
  return static_cast<int>(stored.word[1]);
}

void end_phase_if_complete(Block& block, int number) {
  PhaseBarrier& barrier = block.phase_barriers[number];
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.gathered.time[barrier_agent(number)] = ++barrier.phase;
  barrier.released = barrier.gathered;
  barrier.missing_arrivals = barrier.arrivals;
  block.wake_all();
}

void land_copies(Block& block, int number) {
  PhaseBarrier& barrier = block.phase_barriers[number];
  for (const ChunkCopy& copy : barrier.copies) {
    copy.land(block.shared.finish_write(barrier_agent(number), barrier.phase + 1, copy.to));
    barrier.missing_bytes -= chunk_bytes;
  }
  barrier.copies.clear();
  if (barrier.missing_bytes < 0) {
    fail("the barrier at shared offset ", offset_of(barrier.address), " receives ", -barrier.missing_bytes,
         " bytes more than it expects");
  }
  end_phase_if_complete(block, number);
}

void arrive(const char* instruction, SharedAddress address, int bytes) {
  Block& block = Block::current();
  const int number = find_barrier(block, block.accessor(instruction), address);
  PhaseBarrier& barrier = block.phase_barriers[number];
  if (barrier.missing_arrivals == 0) {
    fail("missing wait: ", instruction, " at shared offset ", offset_of(address),
         " is one arrival too many for a phase whose copies may not have landed");
  }
  if (bytes < 0 || barrier.missing_bytes + bytes > max_count) fail(instruction, " cannot expect ", bytes, " bytes");
  barrier.missing_bytes += bytes;
  block.release(barrier.gathered);
  if (--barrier.missing_arrivals == 0) block.wake_all();
  end_phase_if_complete(block, number);
}

TiledTensor decode(const char* instruction, const TensorMap& map) {
  const Grid& grid = Block::current().grid;
  const auto arguments = reinterpret_cast<std::uintptr_t>(grid.arguments);
  if (!Extent{arguments, arguments + grid.signature.argument_bytes}.holds(reinterpret_cast<std::uintptr_t>(&map),
                                                                          sizeof(map))) {
    fail(instruction, " is given a copy of a tensor map; it needs the kernel's own argument");
  }
  TiledTensor tensor;
  std::memcpy(static_cast<void*>(&tensor), &map, sizeof(tensor));
  if (tensor.mark != TiledTensor::encoded) fail(instruction, " is given a tensor map that was never encoded");
  return tensor;
}

/// Also checks what TMA asks of a box at `at` that lies at `shared`.
TiledTensor decode_for_box(const char* instruction, const TensorMap& map, const int (&at)[5], SharedAddress shared) {
  const TiledTensor tensor = decode(instruction, map);
  if (tensor.rank != 5) fail(instruction, " is given a tensor map of ", tensor.rank, " dimensions; it needs 5");
  if (shared % 128 != 0)
    fail(instruction, " is misaligned: shared offset ", offset_of(shared), " is no multiple of 128");
  if (at[0] * tensor.stride_bytes[0] % chunk_bytes != 0) {
    fail(instruction, " is misaligned: innermost coordinate ", at[0], " is not at a multiple of 16 bytes");
  }
  // The hardware may touch a map's start, wherever the box lies.
  Block::current().global.check("TMA, at its map's start,", tensor.data, tensor.stride_bytes[0], 1);
  return tensor;
}

int64_t box_chunks(const TiledTensor& tensor) {
  int64_t bytes = tensor.stride_bytes[0];
  for (const int size : tensor.box) bytes *= size;
  return bytes / chunk_bytes;
}

/// The part inside the tensor of chunk number `chunk` of the box at `at`.
ChunkCopy source_of(const TiledTensor& tensor, const int (&at)[5], int chunk) {
  const int64_t element_bytes = tensor.stride_bytes[0];
  const int64_t row_chunks = tensor.box[0] * element_bytes / chunk_bytes;
  int64_t offset = at[0] * element_bytes + chunk % row_chunks * chunk_bytes;
  const int64_t bytes = std::min<int64_t>(tensor.sizes[0] * element_bytes - offset, chunk_bytes);
  if (offset < 0 || bytes <= 0) return {};
  int64_t row = chunk / row_chunks;
  for (int dimension = 1; dimension < 5; ++dimension) {
    const int64_t coordinate = at[dimension] + row % tensor.box[dimension];
    if (coordinate < 0 || coordinate >= tensor.sizes[dimension]) return {};
    const uint64_t step = static_cast<uint64_t>(coordinate) * tensor.stride_bytes[dimension];
    offset = static_cast<int64_t>(offset + step);  // Addresses wrap around.
    row /= tensor.box[dimension];
  }
  return {.from = tensor.data + offset, .bytes = static_cast<int>(bytes)};
}

/// Checks the global side of a bulk operation.
Accessor bulk_accessor(const char* instruction, const void* global, int bytes) {
  Block& block = Block::current();
  if (bytes <= 0 || bytes % chunk_bytes != 0) fail(instruction, " is given ", bytes, " bytes, not whole chunks");
  block.global.check(instruction, global, bytes, chunk_bytes);
  return {instruction, block.warp_index(), block.warp().clock, true};
}

void start_stores(const char* instruction, const ChunkStore& first, int bytes) {
  Block& block = Block::current();
  const Accessor reader = bulk_accessor(instruction, first.to, bytes);
  for (int offset = 0; offset < bytes; offset += chunk_bytes) {
    block.shared.start_read(reader, first.from + offset);
    block.thread().stores.push_back({first.to + offset / 4, first.from + offset, first.adds});
  }
}

}  // namespace
}  // namespace warpfit::emulator

namespace warpfit::ptx {

using emulator::Block;
using emulator::fail;

void barrier_init(SharedAddress barrier, int arrivals) {
  Block& block = Block::current();
  if (arrivals < 1 || arrivals > emulator::max_count) fail("barrier_init cannot count ", arrivals, " arrivals");
  if (block.phase_barriers.size() == emulator::max_barriers) {
    fail("the emulator follows at most ", emulator::max_barriers, " barriers in a block");
  }
  const Words<2> stored{{emulator::barrier_mark, static_cast<uint32_t>(block.phase_barriers.size())}};
  std::memcpy(block.shared.write(block.accessor("barrier_init"), barrier, sizeof(stored)), &stored, sizeof(stored));
  emulator::PhaseBarrier& state = block.phase_barriers.emplace_back();
  state.address = barrier;
  state.arrivals = state.missing_arrivals = arrivals;
}

void barrier_arrive(SharedAddress barrier) { emulator::arrive("barrier_arrive", barrier, 0); }

void barrier_arrive_expecting(SharedAddress barrier, int bytes) {
  emulator::arrive("barrier_arrive_expecting", barrier, bytes);
}

void barrier_wait(SharedAddress barrier, uint32_t parity) {
  Block& block = Block::current();
  if (parity > 1) fail("barrier_wait is given parity ", parity, "; it must be 0 or 1");
  const int number = emulator::find_barrier(block, block.accessor("barrier_wait"), barrier);
  const emulator::PhaseBarrier& state = block.phase_barriers[number];
  block.wait_until({"barrier_wait", emulator::offset_of(barrier), static_cast<int>(parity)}, [&] {
    if (state.phase % 2 == parity && state.missing_arrivals == 0) emulator::land_copies(block, number);
    return state.phase % 2 != parity;
  });
  block.warp().clock.join(state.released);
}

void fence_async_proxy() {
  Block& block = Block::current();
  auto& time = block.warp().clock.time;
  std::copy_n(time.begin(), emulator::max_warps, time.begin() + emulator::fenced_agent(0));
  ++time[block.warp_index()];
}

void prefetch_tensor_map(const TensorMap& map) { emulator::decode("prefetch_tensor_map", map); }

void prefetch_box(const TensorMap& map, const int (&at)[5]) {
  const emulator::TiledTensor tensor = emulator::decode_for_box("prefetch_box", map, at, 0);
  for (int chunk = 0; chunk < emulator::box_chunks(tensor); ++chunk) {
    const emulator::ChunkCopy copy = emulator::source_of(tensor, at, chunk);
    if (copy.bytes != 0) Block::current().global.check("prefetch_box", copy.from, copy.bytes, emulator::chunk_bytes);
  }
}

void stream_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier) {
  copy_box(to, map, at, barrier);
}

void copy_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier) {
  Block& block = Block::current();
  const emulator::TiledTensor tensor = emulator::decode_for_box("copy_box", map, at, to);
  emulator::Accessor writer = block.accessor("copy_box");
  writer.async_proxy = true;
  emulator::PhaseBarrier& state = block.phase_barriers[emulator::find_barrier(block, writer, barrier)];
  for (int chunk = 0; chunk < emulator::box_chunks(tensor); ++chunk) {
    emulator::ChunkCopy copy = emulator::source_of(tensor, at, chunk);
    copy.to = emulator::swizzle(to + chunk * emulator::chunk_bytes, tensor.swizzle_bytes);
    if (copy.bytes != 0) block.global.check("copy_box", copy.from, copy.bytes, emulator::chunk_bytes);
    block.shared.start_write(writer, copy.to);
    state.copies.push_back(copy);
  }
  block.wake_all();
}

void store_box(const TensorMap& map, const int (&at)[5], SharedAddress from) {
  const emulator::TiledTensor tensor = emulator::decode_for_box("store_box", map, at, from);
  if (std::ranges::min(at) < 0) fail("store_box is given a negative coordinate");
  for (int chunk = 0; chunk < emulator::box_chunks(tensor); ++chunk) {
    const emulator::ChunkCopy place = emulator::source_of(tensor, at, chunk);
    if (place.bytes == 0) continue;
    auto* to = reinterpret_cast<float*>(const_cast<std::byte*>(place.from));  // NOLINT(*-const-cast)
    const SharedAddress own = emulator::swizzle(from + chunk * emulator::chunk_bytes, tensor.swizzle_bytes);
    emulator::start_stores("store_box", {to, own, false}, place.bytes);
  }
}

void copy_bulk(SharedAddress to, const void* from, int bytes, SharedAddress barrier) {
  Block& block = Block::current();
  const emulator::Accessor writer = emulator::bulk_accessor("copy_bulk", from, bytes);
  emulator::PhaseBarrier& state = block.phase_barriers[emulator::find_barrier(block, writer, barrier)];
  for (int offset = 0; offset < bytes; offset += emulator::chunk_bytes) {
    block.shared.start_write(writer, to + offset);
    state.copies.push_back({to + offset, static_cast<const std::byte*>(from) + offset, emulator::chunk_bytes});
  }
  block.wake_all();
}

void add_bulk(float* to, SharedAddress from, int bytes) { emulator::start_stores("add_bulk", {to, from, true}, bytes); }

void store_bulk(void* to, SharedAddress from, int bytes) {
  emulator::start_stores("store_bulk", {static_cast<float*>(to), from, false}, bytes);
}

void wait_bulk_reads() {
  Block& block = Block::current();
  const emulator::Agent warp = block.warp_index();
  for (const auto [to, from, adds] : std::exchange(block.thread().stores, {})) {
    float terms[4];
    std::memcpy(terms, block.shared.finish_read(warp, block.warp().clock.time[warp], from), sizeof(terms));
    for (int i = 0; i < 4; ++i) to[i] = adds ? to[i] + terms[i] : terms[i];
  }
}

void wait_bulk_writes() { wait_bulk_reads(); }

void store_matrices(SharedAddress row, const Words<4>& from) {
  const int lane = thread_index() % warp_size;
  for (int m = 0; m < 4; ++m) store_shared(shuffle(row, 8 * m + lane / 4) + 4 * (lane % 4), Words<1>{{from.word[m]}});
}

}  // namespace warpfit::ptx
