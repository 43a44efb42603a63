#include "rules/support.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace torchext::rules {
namespace {

bool names_dims(const std::string& name) {
  return name.starts_with("dim") && (name.size() <= 4 || name == "dimension");
}

bool onednn_has(const char* question) {
  const auto op = c10::Dispatcher::singleton().findSchema({question, ""});
  Stack answer;
  if (op) {
    op->callBoxed(answer);
  }
  return op && answer.at(0).toBool();
}

bool has_amx(at::ScalarType dtype) {
#ifdef __x86_64__
  unsigned a, b, c, d;
  return dtype == at::kHalf ? __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 21 & 1)
                            : __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
#else
  return false;
#endif
}

}  // namespace

bool can_widen(const Tensor& input, const Tensor& weight) {
  const at::ScalarType dtype = weight.scalar_type();
  return weight.is_cpu() && input.scalar_type() == dtype &&
         (dtype == at::kBFloat16 || dtype == at::kHalf);
}

bool prefers_widening(const Tensor& input, const Tensor& weight) {
  if (!can_widen(input, weight)) {
    return false;
  }
  static const bool has_bfloat16 = onednn_has("mkldnn::_is_mkldnn_bf16_supported"),
                    has_float16 = onednn_has("mkldnn::_is_mkldnn_fp16_supported");
  const bool half = weight.scalar_type() == at::kHalf;
  return takes(Shortcut::kWidening, !(half ? has_float16 : has_bfloat16));
}

bool tiles_would_span_rows(const Tensor& one, const Tensor& other, const SymInt& length) {
  static const bool has_bfloat16 = has_amx(at::kBFloat16), has_float16 = has_amx(at::kHalf);
  const bool tiled = one.scalar_type() == at::kHalf ? has_float16 : has_bfloat16;
  return (tiled || takes(Shortcut::kWidening, /*pays=*/false)) && can_widen(one, other) &&
         length.maybe_as_int().value_or(1) % 32 != 0;
}

void in_float32(Call& call, const Rule& rule) {
  const at::ScalarType dtype = call[0].toTensor().scalar_type();
  for (size_t i = 1; i < call.arity(); ++i) {
    if (call.is_tensor(i) && call[i].toTensor().scalar_type() != dtype) {
      return rule(call);
    }
  }
  call.decompose([dtype](const OperatorHandle& op, Stack& stack) {
    c10::impl::ExcludeDispatchKeyGuard uncast(c10::autocast_dispatch_keyset);
    edit_tensors(arguments_of(op, stack), [](Tensor& t) { t = t.to(at::kFloat); });
    op.callBoxed(&stack);
    edit_tensors(results_of(op, stack), [&](Tensor& t) { t = t.to(dtype); });
  });
}

Tensor example_numbers(const Call& call, const Tensor& like, int64_t rank) {
  return pad_rank(at::arange(call.batch_size, like.options().dtype(at::kLong)), rank);
}

void broadcast_operands(Call& call) {
  at::SymDimVector shape;
  for (size_t i = 0; i < call.arity(); ++i) {
    if (call.is_tensor(i)) {
      shape = at::infer_size_symdimvector(shape, call.operand(i).shape());
    }
  }
  for (size_t i = 0; i < call.arity(); ++i) {
    if (const Operand x = call.operand(i); x.defined()) {
      const bool ready = x.batched && x.shape() == SymIntArrayRef(shape);
      call[i] = ready ? x.value : aligned(x, shape.size()).expand_symint(call.batch_of(shape));
    }
  }
}

void along_dims(Call& call, Along how) {
  const int64_t rank = call.operand(0).rank();
  const bool scalar_results = call.operand(how.like).rank() == 0;
  TORCH_CHECK_INDEX(how.takes_scalars || rank > 0, call.op.operator_name().name,
                    ": cannot be applied to a tensor with no dimensions");
  for (size_t i = 0; i < call.arity(); ++i) {
    if (call.is_tensor(i)) {
      if (static_cast<int>(i) != how.skip) {
        call[i] = pad_rank(call.batched(i), 1);
      }
    } else if (names_dims(call.name_of_argument(i))) {
      if (how.none_means_all && is_none_or_empty(call[i])) {
        call[i] = at::IntArrayRef(dims_between(1, std::max<int64_t>(rank, 1) + 1));
      } else if (call[i].isList()) {
        at::DimVector dims = call[i].toDimVector();
        for (int64_t& dim : dims) {
          dim = physical_dim(dim, rank);
        }
        call[i] = at::IntArrayRef(dims);
      } else if (call[i].isInt()) {
        call[i] = physical_dim(call[i].toInt(), rank);
      }
    }
  }
  call.run();
  if (scalar_results) {
    edit_tensors(call.results(), [](Tensor& t) { t = t.dim() > 1 ? t.squeeze(1) : t; });
  }
}

}  // namespace torchext::rules
