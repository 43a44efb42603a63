#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "core/prelude.h"

namespace torchext {

// Facts about each operator, computed once by `Facts(op)`. A lookup takes no lock.
template <class Facts>
class OperatorTable {
 public:
  static const Facts& lookup(const OperatorHandle& op) {
    thread_local std::array<Slot, 509> slots{};
    const void* key = &op.operator_name();
    Slot& slot = slots[reinterpret_cast<uintptr_t>(key) % slots.size()];
    const uint64_t epoch = epoch_.load(std::memory_order_acquire);
    if (C10_UNLIKELY(slot.key != key || slot.epoch != epoch)) {
      slot = {key, instance().find_or_make(op), epoch};
    }
    return *slot.facts;
  }

  // Makes the next lookup compute the facts again. The old ones are leaked: a running kernel may
  // still be reading them.
  static void forget(const OperatorHandle& op) {
    OperatorTable& table = instance();
    table.erase(op);
  }

 private:
  struct Slot {
    const void* key;
    const Facts* facts;
    uint64_t epoch;
  };

  // A removed operator's address can be reused by the next one defined.
  struct Listener : c10::OpRegistrationListener {
    explicit Listener(OperatorTable& table) : table(table) {}
    void onOperatorRegistered(const OperatorHandle&) override {}
    void onOperatorDeregistered(const OperatorHandle& op) override { table.erase(op); }
    OperatorTable& table;
  };

  OperatorTable()
      : listening_(c10::Dispatcher::singleton().addRegistrationListener(
            std::make_unique<Listener>(*this))) {}

  static OperatorTable& instance() {
    static auto* table = new OperatorTable();
    return *table;
  }

  void erase(const OperatorHandle& op) {
    std::lock_guard lock(mutex_);
    if (facts_.erase(&op.operator_name())) {
      epoch_.fetch_add(1, std::memory_order_release);
    }
  }

  const Facts* find_or_make(const OperatorHandle& op) {
    {
      std::lock_guard lock(mutex_);
      if (const auto found = facts_.find(&op.operator_name()); found != facts_.end()) {
        return found->second;
      }
    }
    // Made outside the lock, because making may call Python.
    const Facts* made = new Facts(op);
    std::lock_guard lock(mutex_);
    return facts_.try_emplace(&op.operator_name(), made).first->second;
  }

  static inline std::atomic<uint64_t> epoch_{0};
  std::mutex mutex_;
  std::unordered_map<const void*, const Facts*> facts_;
  c10::RegistrationHandleRAII listening_;
};

}  // namespace torchext
