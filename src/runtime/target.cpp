// The only place that draws conclusions from an architecture's number.
#include "runtime/target.hpp"

#include "core/errors.hpp"
#include "runtime/log.hpp"

namespace warpfit::runtime {
namespace {

constexpr int hopper = 90;
// 12.1 and 12.2 may let a warp use registers that it has given away, which ends in an illegal instruction. 12.3 is
// untested.
constexpr int first_nvrtc_with_warpgroups = 12040;
constexpr int first_nvrtc_with_fp8_mma = 12040;
constexpr int first_nvrtc_with_fp8_half_sums = 12080;

constexpr std::uint32_t bit(Feature feature) { return static_cast<std::uint32_t>(feature); }

// What an architecture's PTX can say. Every later GPU runs it too, except for wgmma, which is Hopper's alone.
std::uint32_t instructions_of(int architecture) {
  std::uint32_t bits = bit(Feature::half_sums);
  if (architecture >= 80) bits |= bit(Feature::async_copy) | bit(Feature::wide_mma) | bit(Feature::bfloat16);
  if (architecture >= 89) bits |= bit(Feature::fp8_mma) | bit(Feature::fp8_conversion) | bit(Feature::fp8_half_sums);
  if (architecture >= hopper) bits |= bit(Feature::tensor_copy);
  if (architecture == hopper) bits |= bit(Feature::warpgroup_mma);
  return bits;
}

void check_can_imitate(const DeviceInfo& gpu, const DeviceInfo& card) {
  const auto refuse = [&](const auto&... reason) {
    core::fail(Error::Kind::invalid_argument, card.name, " (sm_", card.capability, ") cannot behave as ", gpu.name,
               " (sm_", gpu.capability, "): ", reason..., "; choose a lesser profile, or use warpfit.explain");
  };
  const Features available{instructions_of(card.capability)};
  for (const auto& [feature, name] : all_features) {
    if (gpu.features.has(feature) && !available.has(feature)) refuse("it lacks ", name);
  }
  if (gpu.shared_bytes_per_block > card.shared_bytes_per_block) {
    refuse("a block gets ", card.shared_bytes_per_block, " bytes of shared memory, not ", gpu.shared_bytes_per_block);
  }
}

}  // namespace

std::string Target::name() const {
  return core::concat(is_virtual ? "compute_" : "sm_", architecture, features.has(Feature::warpgroup_mma) ? "a" : "");
}

Features features_of(int capability) {
  // Hopper and data-centre Blackwell accept FP8 in mma.sync, but widen it to fp16 first.
  const bool widens_fp8 = capability >= hopper && capability < 120;
  // They and the A100 sum as fast in fp32 as in fp16.
  const bool fast_fp32_sums = capability == 80 || widens_fp8;
  return {instructions_of(capability) & ~(widens_fp8 ? bit(Feature::fp8_mma) | bit(Feature::fp8_half_sums) : 0) &
          ~(fast_fp32_sums ? bit(Feature::half_sums) : 0)};
}

Fit fit(const DeviceInfo& gpu, const DeviceInfo& card, const CompilerInfo& compiler) {
  check_can_imitate(gpu, card);

  Target target;
  for (const int architecture : compiler.architectures) {
    if (architecture <= min(gpu.capability, card.capability))
      target.architecture = max(target.architecture, architecture);
  }
  if (target.architecture == 0) {
    core::fail(Error::Kind::unavailable, "NVRTC ", version_text(compiler.version), " no longer compiles for sm_",
               gpu.capability, "; name an older one in WARPFIT_NVRTC");
  }
  target.is_virtual = target.architecture != card.capability;
  target.features.bits = gpu.features.bits & instructions_of(target.architecture);
  if (compiler.version < first_nvrtc_with_warpgroups && target.features.has(Feature::warpgroup_mma)) {
    target.features.bits &= ~bit(Feature::warpgroup_mma);
    warn_once(core::concat("NVRTC ", version_text(compiler.version), " cannot build the fastest kernels for ", gpu.name,
                           ", so slower ones run; name NVRTC ", version_text(first_nvrtc_with_warpgroups),
                           " or newer in WARPFIT_NVRTC"));
  }
  if (compiler.version < first_nvrtc_with_fp8_mma) target.features.bits &= ~bit(Feature::fp8_mma);
  if (compiler.version < first_nvrtc_with_fp8_half_sums) target.features.bits &= ~bit(Feature::fp8_half_sums);

  DeviceInfo device = gpu;
  device.features = target.features;
  device.sm_count = card.sm_count;
  device.l2_bytes = card.l2_bytes;
  if (gpu.name != card.name) device.name = core::concat(card.name, " behaving as ", gpu.name);
  return {device, target};
}

std::string version_text(int version) { return core::concat(version / 1000, ".", version % 1000 / 10); }

}  // namespace warpfit::runtime
