#include "fallback/guard.h"

#include <torch/csrc/autograd/functions/utils.h>

#include <map>
#include <mutex>

#include "core/arguments.h"
#include "core/call_site.h"
#include "core/compat.h"
#include "core/keys.h"

namespace torchext::fallback {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::variable_list;
namespace autograd = torch::autograd::impl;

// The calls of one operator from one line. They are reported once in each backward pass, however
// many a loop or a transform made of them.
struct Report {
  static Report& of(const std::string& op, const CallSite& site, bool writes_only) {
    static std::mutex mutex;
    static auto* reports = new std::map<std::pair<std::string, std::string>, Report*>();
    std::lock_guard lock(mutex);
    Report*& found = (*reports)[{op, site.str()}];
    found = found ? found : new Report{op, site};
    found->writes_only = writes_only;
    return *found;
  }

  void issue(bool raises, const char* what, const char* consequence) const {
    const std::string message = c10::str(
        op, ", called at ", site.str(), ": ", what,
        ", but an autograd kernel was not registered for ", writes_only ? "its write" : "it",
        ", so ", consequence,
        writes_only ? ". Call it in an autograd.Function that uses ctx.mark_dirty, or under "
                      "torch.no_grad()."
                    : ". Give it a derivative with torch.library.register_autograd, or declare "
                      "that it has none "
                      "with torchext.autograd_fallback.mark_non_differentiable.");
    TORCH_CHECK(!raises, message);
    warn_at(message, site);
  }

  void issue_in_backward(bool raises) {
    const int pass = torch::autograd::get_current_graph_task_id();
    if (last_pass.exchange(pass) != pass || raises) {
      issue(raises, "backward went through this operator", "the gradient may be missing or wrong");
    }
  }

  const std::string op;
  const CallSite site;
  std::atomic<int> last_pass{-1};
  std::atomic<bool> writes_only{false};
};

// Passes the gradient on to whatever history the kernel left. Its other edges carry nothing: they
// make it run whenever an input's gradient is wanted.
struct MissingDerivative : torch::autograd::Node {
  MissingDerivative(edge_list edges, Report& report, bool raises)
      : Node(std::move(edges)), report(report), raises(raises) {}

  std::string name() const override { return "MissingDerivative"; }

  variable_list apply(variable_list&& grads) override {
    report.issue_in_backward(raises);
    variable_list onward(num_outputs());
    if (next_edge(0).is_valid()) {
      onward[0] = std::move(grads[0]);
    }
    return onward;
  }

  Report& report;
  const bool raises;
};

// A leaf has no history to put a node in. So a write to one is reported by a hook, at the next
// backward pass that reaches it.
struct WrittenLeaf : torch::autograd::FunctionPreHook {
  static void arm(const Tensor& leaf, Report& report, bool raises) {
    WrittenLeaf* hook = nullptr;
    for (const auto& other : autograd::hooks(leaf)) {
      hook = hook ? hook : dynamic_cast<WrittenLeaf*>(other.get());
    }
    if (!hook) {
      auto made = std::make_unique<WrittenLeaf>();
      hook = made.get();
      autograd::add_hook(leaf, std::move(made));
    }
    hook->raises = raises;
    hook->report = &report;
  }

  variable_list operator()(const variable_list& grads) override {
    if (Report* waiting = report.exchange(nullptr)) {
      waiting->issue_in_backward(raises);
    }
    return grads;
  }

  std::atomic<Report*> report{nullptr};
  std::atomic<bool> raises{false};
};

// -1 if there is no tangent.
int64_t tangent_version(const Tensor& tensor) {
  return has_tangent(tensor) ? version_of(tensor._fw_grad(/*level=*/0)) : -1;
}

class Guard {
 public:
  Guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, Recording recording)
      : op_(op),
        stack_(stack),
        mode_(mode),
        writes_only_(recording == Recording::kWritesOnly),
        strict_(mode == Mode::kError || !mode) {
    const bool records = recording != Recording::kOff;
    const Values arguments = arguments_of(op, stack);
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const Tensor& tensor) {
        inputs_.push_back(tensor);
        if (records && tensor.requires_grad() && c10::GradMode::is_enabled()) {
          edges_.push_back(autograd::gradient_edge(tensor));
        }
        has_tangents_ = has_tangents_ || (records && has_tangent(tensor));
        if (is_written(op.schema().arguments()[i])) {
          written_.push_back(
              {tensor, version_of(tensor), base_of(tensor).grad_fn(), tangent_version(tensor)});
        }
      });
    }
  }

  void after_kernel() {
    if (writes_only_) {
      // Its autograd kernel has dealt with these.
      std::erase_if(written_, [](const Written& w) {
        return base_of(w.tensor).grad_fn() != w.base_history ||
               tangent_version(w.tensor) != w.tangent_version;
      });
    }
    const Values results = writes_only_ ? Values() : results_of(op_, stack_);
    const bool reports_tangent =
        has_tangents_ && (any_tensor(results, is_differentiable) ||
                          std::ranges::any_of(written_, is_differentiable, &Written::tensor));
    const bool drops_tangent = reports_tangent && drops_a_tangent();
    if (!edges_.empty() || reports_tangent) {
      report_ = &Report::of(op_.operator_name().name, find_call_site(), writes_only_);
    }
    // Only where the kernel has not: it may have saved the tensor at its present version.
    for (const Written& written : written_) {
      if (!written.tensor.is_inference() && version_of(written.tensor) == written.version) {
        autograd::bump_version(written.tensor);
      }
    }
    if (!edges_.empty()) {
      for (const Written& written : written_) {
        mark_written(written);
      }
      edit_tensors(results, [&](Tensor& result) { mark_result(result); });
      // No backward pass will come by a buffer that has no history, so this is the last chance.
      const auto is_untracked = [](const Tensor& t) {
        return is_differentiable(t) && !t.requires_grad();
      };
      if (std::ranges::any_of(written_, is_untracked, &Written::tensor)) {
        report_->issue(raises(/*surely_lost=*/true),
                       "this operator wrote into a tensor that does not require grad",
                       "no gradient will flow from that tensor to the other arguments");
      }
    }
    // A tangent that survives may still lack the part that went through opaque code.
    if (reports_tangent) {
      report_->issue(raises(drops_tangent), "a forward-mode tangent reached this operator",
                     drops_tangent ? "the tangent is dropped" : "the tangent may be wrong");
    }
  }

 private:
  // With what it had before the kernel ran.
  struct Written {
    Tensor tensor;
    int64_t version;
    NodePtr base_history;
    int64_t tangent_version;
  };

  bool raises(bool surely_lost) const { return mode_ ? mode_ == Mode::kError : surely_lost; }

  bool is_written_tensor(const Tensor& tensor) const {
    return std::ranges::any_of(written_,
                               [&](const Written& w) { return w.tensor.is_same(tensor); });
  }

  bool drops_a_tangent() {
    // A write that autograd did not see leaves the old tangent, or none, beside the new value.
    const auto unseen = [](const Written& w) {
      return is_differentiable(w.tensor) && tangent_version(w.tensor) == w.tangent_version;
    };
    return std::ranges::any_of(written_, unseen) ||
           any_tensor(results_of(op_, stack_),
                      [](const Tensor& t) { return is_differentiable(t) && !has_tangent(t); });
  }

  // A node to go between `tensor` and its history so far.
  Edge report_edge(const Tensor& tensor, bool surely_lost) {
    edge_list edges{tensor.requires_grad() ? autograd::gradient_edge(tensor) : Edge()};
    edges.insert(edges.end(), edges_.begin(), edges_.end());
    const NodePtr node =
        make_node<MissingDerivative>(std::move(edges), *report_, raises(surely_lost));
    return {node, node->add_input_metadata(tensor)};
  }

  void mark_written(const Written& written) {
    const Tensor& tensor = written.tensor;
    const Tensor base = base_of(tensor);
    const bool unseen = base.grad_fn() == written.base_history;
    const bool gains_history =
        strict_ && !tensor.requires_grad() && is_differentiable(base) && !base.is_inference();
    if (!base.is_leaf() || gains_history) {
      // On the base, so that its views, which rebuild their history after a write, all have it.
      autograd::rebase_history(base, report_edge(base, unseen));
      if (tensor.is_view()) {
        // The kernel's own write may have made this one rebuild it already.
        autograd::get_view_autograd_meta(tensor)->set_attr_version(tensor._version() - 1);
      }
    } else if (base.requires_grad()) {
      WrittenLeaf::arm(base, *report_, raises(unseen));
    } else if (!tensor.is_leaf()) {
      autograd::set_gradient_edge(tensor, report_edge(tensor, unseen));
    } else if (tensor.requires_grad()) {
      WrittenLeaf::arm(tensor, *report_, raises(unseen));
    }
  }

  // The result may be an input or a tensor that the kernel keeps, so it is replaced, not changed.
  void mark_result(Tensor& result) {
    if (!is_differentiable(result) || is_written_tensor(result)) {
      return;
    }
    const Tensor base = base_of(result);
    const auto shares_base = [&](const Tensor& input) { return base_of(input).is_same(base); };
    Edge edge = report_edge(result, !result.requires_grad());
    const Tensor tangent = result._fw_grad(/*level=*/0);
    if (result.requires_grad() && result.layout() == at::kStrided &&
        std::ranges::any_of(inputs_, shares_base)) {
      result = result.alias();
    } else {
      result = result.tensor_data();
      if (tangent.defined()) {
        result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
      }
    }
    autograd::set_gradient_edge(result, std::move(edge));
  }

  const OperatorHandle& op_;
  Stack& stack_;
  const std::optional<Mode> mode_;
  const bool writes_only_;
  // Whether a written tensor that did not require grad comes to, so that backward can report it.
  const bool strict_;
  std::vector<Tensor> inputs_;
  std::vector<Written> written_;
  edge_list edges_;
  bool has_tangents_ = false;
  Report* report_ = nullptr;
};

}  // namespace

// `torch.library.custom_op` gives an operator this tag, and an autograd kernel that looks only at
// its results. `mark_non_differentiable` registers at our key.
bool may_hide_a_write(const OperatorHandle& op) {
  return op.schema().is_mutable() && !is_aten(op) && op.hasTag(at::Tag::pt2_compliant_tag) &&
         !op.hasKernelForDispatchKey(keys::kFallback);
}

void guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, Recording recording,
           c10::function_ref<void()> run) {
  Guard call(op, stack, mode, recording);
  run();
  call.after_kernel();
}

}  // namespace torchext::fallback
