#include "transforms/vmap/view_copies.h"

namespace torchext {
namespace {

// The tensor whose storage all aliases of `tensor` share. Under `functionalize` that is the
// functional tensor, since the one inside it is replaced at every write.
Tensor owner_of(Tensor tensor) {
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    tensor = Tensor(wrapper->value());
  }
  return tensor;
}

c10::weak_intrusive_ptr<c10::StorageImpl> memory_of(const Tensor& tensor) {
  return owner_of(tensor).storage().getWeakStorageImpl();
}

}  // namespace

ViewCopies::Node& ViewCopies::node_of(Memory memory) {
  const c10::StorageImpl* key = memory._unsafe_get_target();
  return nodes_.try_emplace(key, Node{std::move(memory)}).first->second;
}

void ViewCopies::add(const Tensor& copy, const Tensor& source, Keys keys, BorrowedPtr borrowed) {
  if (!owner_of(copy).has_storage() || !owner_of(source).has_storage()) {
    return;
  }
  Memory of_copy = memory_of(copy), of_source = memory_of(source);
  std::lock_guard lock(mutex_);
  // Doubling keeps the cost of each addition constant.
  if (nodes_.size() > 2 * count_after_sweep_ + 16) {
    sweep();
  }
  Node &to = node_of(std::move(of_copy)), &from = node_of(std::move(of_source));
  to.keys = std::move(keys);
  to.sources.insert(&from);
  from.copies.insert(&to);
  to.borrowed.insert(from.borrowed.begin(), from.borrowed.end());
  if (borrowed) {
    to.borrowed.insert(std::move(borrowed));
    has_borrowed_ = true;
  }
}

// Dead memory matters only where it joins several copies. Otherwise its sources become its copy's.
void ViewCopies::sweep() {
  std::erase_if(nodes_, [](const auto& entry) {
    Node* node = const_cast<Node*>(&entry.second);
    if (!node->memory.expired() || node->copies.size() > 1) {
      return false;
    }
    for (Node* source : node->sources) {
      source->copies.erase(node);
      source->copies.insert(node->copies.begin(), node->copies.end());
    }
    for (Node* copy : node->copies) {
      copy->sources.erase(node);
      copy->sources.merge(node->sources);
    }
    return true;
  });
  count_after_sweep_ = nodes_.size();
}

std::optional<Keys> ViewCopies::disturbed_by(const Tensor& target) {
  if (std::lock_guard lock(mutex_); nodes_.empty()) {
    return std::nullopt;
  }
  if (!owner_of(target).has_storage()) {
    return std::nullopt;
  }
  // Before the lock, since copying a tensor can wait for the GIL.
  const Memory memory = memory_of(target);
  std::lock_guard lock(mutex_);
  const auto found = nodes_.find(memory._unsafe_get_target());
  if (found == nodes_.end()) {
    return std::nullopt;
  }
  // Up to all that it may stand for, and then down to all that may stand for those.
  std::vector<Node*> related{&found->second};
  std::unordered_set<Node*> seen{&found->second};
  for (const auto edges : {&Node::sources, &Node::copies}) {
    for (size_t i = 0; i < related.size(); ++i) {
      for (Node* next : related[i]->*edges) {
        if (!seen.insert(next).second) {
          continue;
        }
        if (!next->memory.expired()) {
          return (edges == &Node::sources ? related[i] : next)->keys;
        }
        related.push_back(next);
      }
    }
  }
  return std::nullopt;
}

bool ViewCopies::has_missed_write(const Tensor& used) {
  const Tensor owner = used.defined() ? owner_of(used) : used;
  const auto* memory = owner.has_storage() ? owner.storage().unsafeGetStorageImpl() : nullptr;
  std::unordered_set<BorrowedPtr> due;
  if (std::lock_guard lock(mutex_); used.defined()) {
    const auto found = nodes_.find(memory);
    due = found == nodes_.end() ? due : found->second.borrowed;
  } else {
    for (const auto& [_, node] : nodes_) {
      due.insert(node.memory.expired() ? node.borrowed.end() : node.borrowed.begin(),
                 node.borrowed.end());
    }
  }
  return std::ranges::any_of(due, [&](const BorrowedPtr& x) { return x->have_changed(owner); });
}

}  // namespace torchext
