// Note [Shortcuts]
// A shortcut computes what the general path would, in less time or memory. Its preconditions are
// the general path's own predicates, never copies of them. Whether it also pays is a separate
// question, which `takes` lets the tests overrule either way, so that no size threshold can hide a
// wrong result from them.
#pragma once

#include <array>
#include <atomic>

namespace torchext {

enum class Shortcut {
  kPlainPointwise,
  kUnobserved,
  kScratchViews,
  kLazyZeros,
  kWholeLinear,
  kDeferral,
  kUnfolding,
  kChannelsLast,
  kWidening,
  kTransposedProduct,
  kMemberChunks,
  kStackedStep,
  kLstmBackward,
  kFunctionalCall,
  kFlatCall,
  kCopiedRows,
  kPlainValues,
  kWideProducts,
  kAttentionBlocks,
  kCount
};

enum class Taken { kIfItPays, kNever, kAlways };

// For the whole process.
inline std::array<std::atomic<Taken>, static_cast<int>(Shortcut::kCount)> shortcut_settings;

// Whether to take a shortcut whose preconditions hold.
inline bool takes(Shortcut shortcut, bool pays = true) {
  const Taken taken = shortcut_settings[static_cast<int>(shortcut)].load(std::memory_order_relaxed);
  return taken == Taken::kIfItPays ? pays : taken == Taken::kAlways;
}

}  // namespace torchext
