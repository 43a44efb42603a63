#include "transforms/value/lineage.h"

#include "core/operators.h"

namespace torchext {
namespace {

std::mutex children_mutex;

LineagePtr leave_parent(Lineage& view) {
  if (view.parent) {
    std::lock_guard lock(children_mutex);
    // Views tend to die young, so search from the end.
    auto& siblings = view.parent->children;
    siblings.erase(std::next(std::find(siblings.rbegin(), siblings.rend(), &view)).base());
  }
  return std::move(view.parent);
}

}  // namespace

LineagePtr Lineage::view(LineagePtr parent, const OperatorHandle& op, Stack arguments,
                         size_t index) {
  auto view = c10::make_intrusive<Lineage>();
  view->op = op;
  view->arguments = std::move(arguments);
  view->index = index;
  view->grad_mode = c10::GradMode::is_enabled();
  std::lock_guard lock(children_mutex);
  parent->children.push_back(view.get());
  view->parent = std::move(parent);
  return view;
}

LineagePtr Lineage::detached(LineagePtr parent) {
  static const OperatorHandle detach = find_operator("detach");
  return view(std::move(parent), detach, {}, 0);
}

Lineage::~Lineage() {
  // Ancestors that die with this one are freed by a loop, since a chain can outgrow the stack.
  for (LineagePtr last = leave_parent(*this); last.use_count() == 1;) {
    last = leave_parent(*last);
  }
}

}  // namespace torchext
