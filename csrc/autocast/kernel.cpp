#include "autocast/kernel.h"

#include <c10/util/ScopeExit.h>

#include "autocast/cache.h"
#include "autocast/overflow.h"
#include "autocast/region.h"
#include "autocast/switches.h"
#include "core/arguments.h"
#include "core/keys.h"
#include "core/operator_table.h"

namespace torchext::autocast {
namespace {

// In the order of `kDevices`.
constexpr std::array kTorchKeys{DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU,
                                DispatchKey::AutocastMPS, DispatchKey::AutocastCPU};
constexpr DispatchKeySet kAllTorchKeys({kTorchKeys[0], kTorchKeys[1], kTorchKeys[2],
                                        kTorchKeys[3]});

// torch's kernels for these also repack the weights, so they keep the job.
bool is_fused_rnn(const std::string& name) {
  return name == "aten::_cudnn_rnn" || name == "aten::miopen_rnn" || name == "aten::_lstm_mps";
}

// On a sparse matrix, the kernels of these call a listed operator. Cast only there, below autograd,
// the result would have a dtype that the backward does not expect.
const Name* find_inner_product(const std::string& name) {
  return name == "aten::_sparse_addmm" ? &Name::of("aten::addmm")
         : name == "aten::mv"          ? &Name::of("aten::matmul")
                                       : nullptr;
}

struct Facts {
  explicit Facts(const OperatorHandle& op)
      : name(Name::of(name_of(op))),
        inner_product(find_inner_product(name_of(op))),
        collective(op.operator_name().name.find("c10d") < op.operator_name().name.find("::")),
        in_place(is_aten(op) && op.schema().is_mutable()),
        foreign(!is_aten(op) || is_fused_rnn(op.operator_name().name)) {
    // Collectives and batch norm write without saying so in their schemas.
    const auto& arguments = op.schema().arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (collective || is_written(arguments[i]) || arguments[i].name().starts_with("running_")) {
        written.push_back(i);
      }
    }
  }

  const Name& name;
  const Name* const inner_product;
  const bool collective;
  // Or `out=`.
  const bool in_place;
  // Whether an autocast kernel other than ours may be the one to cast it.
  const bool foreign;
  c10::SmallVector<size_t, 2> written;
};

// Some collectives take a list of lists.
void collect_tensors(const IValue& value, c10::SmallVector<Tensor, 4>& into) {
  if (value.isList() && !value.toListRef().empty() && value.toListRef()[0].isList()) {
    for (const IValue& item : value.toListRef()) {
      collect_tensors(item, into);
    }
  } else {
    for_each_tensor(value, [&](const Tensor& tensor) { into.push_back(tensor); });
  }
}

class Casting {
 public:
  Casting(const OperatorHandle& op, Stack& stack, const Region& region)
      : op_(op), stack_(stack), region_(region) {}

  // Applies the policy of each device that has one for this call. Returns whether any did.
  bool plan(const Name& name) {
    for (size_t i = 0; i < kDevices.size(); ++i) {
      const Policy::Entry* entry = region_.policies[i] ? region_.policies[i]->find(name) : nullptr;
      const auto on_device = [&](const Tensor& t) { return t.device().type() == kDevices[i]; };
      if (entry && at::autocast::is_autocast_enabled(kDevices[i]) &&
          any_tensor(arguments(), on_device)) {
        steps_.emplace_back(kDevices[i], entry);
        switches_ = switches_.add(kTorchKeys[i]);
      }
    }
    return !steps_.empty();
  }

  // With torch's switch off, so that neither its kernel nor ours casts the operator's parts.
  void run() {
    c10::impl::ExcludeDispatchKeyGuard off(switches_);
    if (running_formula().empty()) {
      for (const auto& [device, entry] : steps_) {
        apply(device, *entry);
      }
    }
    op_.callBoxed(&stack_);
    // A result that is a view of a shared cast would let one caller change another's weights.
    if (!shared_.empty()) {
      edit_tensors(results_of(op_, stack_), [&](Tensor& result) {
        const auto aliases = [&](const Tensor& cast) { return cast.is_alias_of(result); };
        if (!result.key_set().has(DispatchKey::Python) && result.has_storage() &&
            std::ranges::any_of(shared_, aliases)) {
          result = result.clone();
        }
      });
    }
  }

 private:
  Values arguments() { return arguments_of(op_, stack_); }

  static bool is_eligible(const Tensor& tensor, at::DeviceType device) {
    return tensor.device().type() == device && tensor.is_floating_point() &&
           tensor.scalar_type() != at::kDouble;
  }

  void apply(at::DeviceType device, const Policy::Entry& entry) {
    const auto eligible = [&](const Tensor& t) { return is_eligible(t, device); };
    switch (entry.cast) {
      case Cast::kLowerPrecision:
        return cast_all(device, at::autocast::get_autocast_dtype(device), /*weights=*/true);
      case Cast::kFloat32:
        return cast_all(device, at::kFloat, /*weights=*/false);
      case Cast::kPromote:
        return promote(device);
      case Cast::kFloat32DtypeArgument:
        if (const auto dtype = op_.schema().argumentIndexWithName("dtype");
            dtype && arguments()[*dtype].isNone() && any_tensor(arguments()[0], eligible)) {
          arguments()[*dtype] = at::kFloat;
        }
        return;
      case Cast::kFloat32Overload:
        if (any_tensor(arguments()[0], eligible)) {
          op_ = c10::Dispatcher::singleton().findSchemaOrThrow(op_.operator_name().name.c_str(),
                                                               entry.detail.c_str());
          stack_.emplace_back(at::kFloat);
        }
        return;
      case Cast::kBanned:
        TORCH_CHECK(false, "autocast: ", name_of(op_), " ", entry.detail);
      default:
        return;
    }
  }

  void promote(at::DeviceType device) {
    std::optional<at::ScalarType> widest;
    for_each_tensor(arguments(), [&](const Tensor& t) {
      if (is_eligible(t, device)) {
        widest = widest.value_or(t.scalar_type()) == t.scalar_type() ? t.scalar_type() : at::kFloat;
      }
    });
    if (widest) {
      cast_all(device, *widest, /*weights=*/false);
    }
  }

  void cast_all(at::DeviceType device, at::ScalarType dtype, bool weights) {
    const bool caches = weights && region_.keeps_cache && region_.cache_enabled &&
                        at::autocast::is_autocast_cache_enabled();
    size_t references = 0;
    const auto cast = [&](Tensor& tensor) {
      if (!is_eligible(tensor, device) || tensor.scalar_type() == dtype) {
        return;
      }
      if (caches && CastCache::accepts(tensor)) {
        shared_.push_back(tensor = cache().cast(tensor, dtype, references));
      } else {
        tensor = tensor.is_sparse() ? cast_sparse(tensor, dtype) : tensor.to(dtype);
      }
    };
    for (size_t i = 0; i < arguments().size(); ++i) {
      // Batch norm's update would go to the copy.
      if (!op_.schema().arguments()[i].name().starts_with("running_")) {
        // The stack has one. Python's binding has another, except to a method's `self`.
        references = i == 0 ? 1 : 2;
        edit_tensors(arguments()[i], cast);
      }
    }
  }

  OperatorHandle op_;
  Stack& stack_;
  const Region& region_;
  c10::SmallVector<std::pair<at::DeviceType, const Policy::Entry*>, 2> steps_;
  DispatchKeySet switches_;
  c10::SmallVector<Tensor, 3> shared_;
};

void pass_on(const OperatorHandle& op, const Facts& facts, DispatchKeySet ks, Stack& stack) {
  c10::SmallVector<Tensor, 4> written;
  for (const size_t i : facts.written) {
    collect_tensors(arguments_of(op, stack)[i], written);
  }
  // Afterwards, since the kernel may itself use the old value; and also if it fails half-way.
  const auto invalidate = c10::make_scope_exit([&] {
    for (const Tensor& tensor : written) {
      // A collective returns before it has written.
      facts.collective ? cache().distrust(tensor) : cache().invalidate(tensor);
    }
  });
  // Some `out=` kernels call `mm` and the like, whose results must fit the output.
  c10::impl::ExcludeDispatchKeyGuard uncast(facts.in_place ? kAllTorchKeys : DispatchKeySet());
  // Another kernel would use torch's cache, which goes stale.
  const bool hides_cache = facts.foreign && op.hasKernelForAnyDispatchKey(kAllTorchKeys) &&
                           at::autocast::is_autocast_cache_enabled();
  if (hides_cache) {
    at::autocast::set_autocast_cache_enabled(false);
  }
  const auto show_cache = c10::make_scope_exit([&] {
    if (hides_cache) {
      at::autocast::set_autocast_cache_enabled(true);
    }
  });
  const DispatchKeySet rest = ks & DispatchKeySet(DispatchKeySet::FULL_AFTER, keys::kAutocast);
  // The transforms offer a call with only the autocast keys, and want it back.
  const bool offered = rest.empty() && c10::impl::tls_is_dispatch_key_included(keys::kFront);
  offered ? op.callBoxed(&stack) : op.redispatchBoxed(rest, &stack);
}

void kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  const Facts& facts = OperatorTable<Facts>::lookup(op);
  note_nesting();
  const bool sparse_product =
      facts.inner_product && any_tensor(arguments_of(op, *stack), std::mem_fn(&Tensor::is_sparse));
  const bool of_interest = facts.name.listed || sparse_product || anyone_detects_overflow();
  const Region* current = of_interest ? current_region() : nullptr;
  if (!current) {
    return pass_on(op, facts, ks, *stack);
  }
  // A copy, because a Python kernel may open a region of its own.
  const Region region = *current;
  Casting casting(op, *stack, region);
  const bool casts =
      casting.plan(facts.name) || (sparse_product && casting.plan(*facts.inner_product));
  const auto run = [&] { casts ? casting.run() : pass_on(op, facts, ks, *stack); };
  region.detects_overflow ? run_checking_overflow(op, *stack, casts, run) : run();
}

}  // namespace

void install() {
  keys::check_free(keys::kAutocast, "autocast");
  keys::install(keys::kAutocast, torch::CppFunction::makeFromBoxedFunction<&kernel>());
}

}  // namespace torchext::autocast
