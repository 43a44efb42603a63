#include "transforms/autograd/view_chains.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

namespace torchext {
namespace {

using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;

// torch's two functions for one view. Each includes its parent's, which cannot be taken out.
struct Link {
  ~Link() {
    // These hold the parent too.
    from_base.reset();
    to_base = nullptr;
    while (parent && parent.use_count() == 1) {
      parent = std::shared_ptr(parent->parent);
    }
  }

  std::shared_ptr<Link> parent;
  std::unique_ptr<ViewFunc> from_base;
  std::function<Tensor(const Tensor&)> to_base;
};

// While one link is replayed, its parent's part of it does nothing.
thread_local const Link* skipped = nullptr;

template <class Function>
Tensor own_step(const Link& link, const Function& function, const Tensor& tensor) {
  const Link* outer = std::exchange(skipped, link.parent.get());
  const auto restore = c10::make_scope_exit([outer] { skipped = outer; });
  return function(tensor);
}

Tensor replay_to_base(const Link& last, Tensor tensor) {
  for (const Link* link = &last; link && link != skipped; link = link->parent.get()) {
    tensor = own_step(*link, link->to_base, tensor);
  }
  return tensor;
}

struct SharedSteps final : ViewFunc {
  explicit SharedSteps(std::shared_ptr<Link> last) : last(std::move(last)) {}

  Tensor operator()(const Tensor& base) const override {
    std::vector<const Link*> links;
    for (const Link* link = last.get(); link && link != skipped; link = link->parent.get()) {
      links.push_back(link);
    }
    Tensor tensor = base;
    for (const Link* link : std::views::reverse(links)) {
      tensor = own_step(*link, *link->from_base, tensor);
    }
    return tensor;
  }

  // It shows no state, so there is none to set.
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>>,
                                          std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<SharedSteps>(last);
  }

  const std::shared_ptr<Link> last;
};

void share(const ViewInfo& of_view, const ViewInfo& of_parent) {
  auto& info = const_cast<ViewInfo&>(of_view);
  if (!info.has_view_fn() || !info.base_.is_same(of_parent.base_) ||
      dynamic_cast<const SharedSteps*>(info.view_fn_.get())) {
    return;
  }
  auto link = std::make_shared<Link>();
  if (const auto* steps = dynamic_cast<const SharedSteps*>(of_parent.view_fn_.get())) {
    link->parent = steps->last;
  }
  link->from_base = std::exchange(info.view_fn_, std::make_unique<SharedSteps>(link));
  link->to_base = std::exchange(info.rev_view_fn_,
                                [link](const Tensor& view) { return replay_to_base(*link, view); });
}

}  // namespace

void share_view_steps(const Tensor& view, const Tensor& parent) {
  const auto* older = torch::autograd::impl::get_view_autograd_meta(parent);
  const auto* newer = older ? torch::autograd::impl::get_view_autograd_meta(view) : nullptr;
  if (!newer || newer == older) {
    return;
  }
  if (newer->has_bw_view() && older->has_bw_view()) {
    share(newer->get_backward_view(), older->get_backward_view());
  }
  if (newer->has_fw_view() && older->has_fw_view()) {
    share(newer->get_forward_view(), older->get_forward_view());
  }
}

}  // namespace torchext
