#include "autocast/policy.h"

namespace torchext::autocast {

Name& Name::of(const std::string& name) {
  static std::mutex mutex;
  static auto* names = new std::unordered_map<std::string, Name*>();
  std::lock_guard lock(mutex);
  Name*& found = (*names)[name];
  return *(found = found ? found : new Name{names->size()});
}

void Policy::set(const std::string& op, Entry entry) {
  Name& name = Name::of(op);
  name.listed = true;
  entries_.resize(std::max(entries_.size(), name.number + 1));
  entries_[name.number] = std::move(entry);
}

const Policy::Entry* Policy::find(const Name& op) const {
  const bool has = op.number < entries_.size() && entries_[op.number].cast != Cast::kNotListed;
  return has ? &entries_[op.number] : nullptr;
}

}  // namespace torchext::autocast
