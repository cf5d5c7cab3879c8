// Runs a kernel's blocks one after another, with a fiber for each thread.
//
// A thread runs until it must wait. Then another lane of its warp runs, and another warp only when none can, so warps
// drift as far apart as the kernel's barriers let them.
//
// A cluster runs as one Block that has the warps of all its members, and a window of shared memory for each.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "emulator/target.hpp"
#include "machine/fault.hpp"
#include "machine/fiber.hpp"
#include "machine/global_memory.hpp"
#include "machine/shared_memory.hpp"
#include "machine/state.hpp"

namespace warpfit::emulator {

struct Grid {
  void (*kernel)(const void* arguments) = nullptr;
  Signature signature;
  const void* arguments = nullptr;
  int device = 0;
  int blocks = 0;
  int cluster_blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
};

/// Throws a Fault that names the block and thread at fault.
void run(const Grid& grid);

/// The operands that each member of a team brought to a collective instruction.
template <typename Operands>
struct Members {
  const Thread* first;

  Operands& operator[](int member) const { return *static_cast<Operands*>(first[member].operands); }
};

class Block {
 public:
  explicit Block(const Grid& launched);

  /// The block that the calling fiber belongs to.
  static Block& current() { return *running; }

  void run(int block_index);

  Thread& thread() { return *thread_; }
  [[nodiscard]] int warp_index() const { return thread_->index / warp_size; }
  [[nodiscard]] int warpgroup_index() const { return thread_->index / warpgroup_size; }
  /// Which of the cluster's blocks the running thread is in.
  [[nodiscard]] int member() const { return thread_->index / grid.threads; }
  [[nodiscard]] SharedAddress window() const { return member() * SharedMemory::window; }
  [[nodiscard]] bool member_lives(int member) const;
  Warp& warp() { return warps[warp_index()]; }
  Warpgroup& warpgroup() { return warpgroups[warpgroup_index()]; }
  Accessor accessor(const char* instruction) { return {instruction, warp_index(), warp().clock}; }

  /// Passes on all that the running warp has done so far, and nothing that it does later.
  void release(Clock& to);

  /// Lets other threads run until `done()`. Whoever may have made it true must call `wake_all`.
  template <typename Done>
  void wait_until(const Wait& wait, Done done) {
    while (!done()) suspend(wait);
  }
  void wake_all();

  /// Lets other threads run, and when none can, other devices.
  void pause();

  /// Waits for the team's threads that have not exited. The last to arrive calls `act()` for all.
  template <typename Act>
  void meet(Team& team, const char* instruction, Act act) {
    if (team.arrived++ == 0) team.instruction = instruction;
    if (team.instruction != instruction) fail("threads diverge: ", instruction, " meets ", team.instruction);
    const uint32_t round = team.round;
    wait_until({instruction}, [&] { return team.round != round || team.arrived + team.exited == team.size; });
    if (team.round != round) return;
    act();
    team.arrived = 0;
    ++team.round;
    wake(team);
  }

  /// An instruction that needs the whole team. The last thread to arrive calls `act(Members<Operands>)`.
  template <typename Operands, typename Act>
  void collective(Team& team, const char* instruction, Operands& operands, Act act) {
    thread_->operands = &operands;
    meet(team, instruction, [&] {
      if (team.exited != 0) fail(instruction, " needs ", team.size, " threads, and ", team.exited, " have exited");
      act(Members<Operands>{&threads_[team.first_thread]});
    });
  }

  /// Opens the barrier if all that it waits for have arrived.
  void try_open(NamedBarrier& barrier);

  const Grid& grid;
  int index = 0;
  GlobalMemory global;
  SharedMemory shared;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16 * max_warps / 4> named_barriers;  // 16 for each block of a cluster; all share the first.
  std::deque<PhaseBarrier> phase_barriers;
  int spare_registers = 0;  // For each thread of one warpgroup.

 private:
  static void thread_main();
  void reset();
  void exit_thread();
  void suspend(const Wait& wait);
  void wake(const Team& team);
  void check_nothing_in_flight() const;
  [[nodiscard]] std::string describe_deadlock() const;

  static constinit thread_local Block* running;

  int thread_count_;
  Stacks stacks_;
  std::vector<Thread> threads_;
  Thread* thread_ = nullptr;
  int live_warps_ = 0;
  bool paused_ = false;
  Fiber host_ = nullptr;
  std::optional<std::string> fault_;
};

}  // namespace warpfit::emulator
