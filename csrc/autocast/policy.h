// A policy for one device, as the kernel reads it. The tables themselves are in Python.
#pragma once

#include <atomic>

#include "core/prelude.h"

namespace torchext::autocast {

enum class Cast {
  kNotListed,
  kLowerPrecision,
  kFloat32,
  kFloat32DtypeArgument,
  kFloat32Overload,
  kPromote,
  kBanned,
  kUnchanged,
};

// An operator's name, numbered so that a policy is an array.
struct Name {
  static Name& of(const std::string& name);

  const size_t number;
  // Whether any policy has ever listed it. Most operators are in none.
  std::atomic<bool> listed{false};
};

class Policy {
 public:
  struct Entry {
    Cast cast = Cast::kNotListed;
    // The overload to redirect to, or the reason for a ban.
    std::string detail;
  };

  void set(const std::string& op, Entry entry);
  // Null if the operator is not listed.
  const Entry* find(const Name& op) const;

  // Of its table, so that compiled code can be told from that of another policy.
  std::string digest;

 private:
  std::vector<Entry> entries_;
};

}  // namespace torchext::autocast
