// Reductions, scans, softmax, sorting: whatever works along dimensions that its arguments name.
#include "core/operators.h"
#include "rules/support.h"

namespace torchext::rules {
namespace {

bool takes_list(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() == c10::ListType::Kind;
}

// An operator whose one optional `dim` was left out, so that it sees the example flattened.
void over_flattened(Call& call) {
  const int dim = call.find("dim"), keepdim = call.find("keepdim");
  if (!call[dim].isNone()) {
    return along_dims(call, {});
  }
  const Operand self = call.operand(0);
  const bool keep = call[keepdim].toBool();
  call[0] = flatten_examples(self.value);
  call[dim] = 1;
  call[keepdim] = false;
  call.run();
  for (IValue& result : call.results()) {
    result = pad_rank(result.toTensor(), keep ? self.rank() : 0);
  }
}

// An operator with no `dim` argument, by way of a twin that has one.
Rule whole(const char* twin_name) {
  return [twin_name](Call& call) {
    const OperatorHandle twin = find_operator(twin_name);
    const auto& arguments = twin.schema().arguments();
    const bool many_dims = takes_list(arguments[*twin.schema().argumentIndexWithName("dim")]);
    const Tensor batch = call.batched(0);
    const Tensor self = many_dims && batch.dim() > 1 ? batch : flatten_examples(batch);
    Stack stack{self};
    for (const c10::Argument& argument : c10::ArrayRef(arguments).slice(1)) {
      if (argument.name() == "dim") {
        stack.push_back(many_dims ? IValue(at::IntArrayRef(dims_between(1, self.dim())))
                                  : IValue(1));
      } else if (argument.name() == "keepdim") {
        stack.emplace_back(false);
      } else {
        stack.push_back(call[call.find(argument.name())]);
      }
    }
    twin.callBoxed(&stack);
    call.returns(std::move(stack[0]));
  };
}

// For `any` and `all`, an empty list of dimensions means none of them.
void any_or_all(Call& call) {
  const bool nothing_named = call[1].isNone();
  if (!nothing_named && is_none_or_empty(call[1])) {
    return call.run();
  }
  along_dims(call, {.none_means_all = true});
}

void roll(Call& call) {
  if (!is_none_or_empty(call[2])) {
    return along_dims(call, {});
  }
  const Tensor self = call.batched(0);
  call[0] = flatten_examples(self);
  call[2] = std::vector<int64_t>{1};
  call.run();
  call.result() = call.result().view_symint(self.sym_sizes());
}

const RegisterRules reduction_rules({
    {{"sum.dim_IntList", "nansum", "mean.dim", "amax", "amin", "logsumexp", "var.correction",
      "std.correction", "var_mean.correction", "std_mean.correction", "linalg_vector_norm",
      "linalg__powsum", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype",
      "count_nonzero.dim_IntList", "hash_tensor"},
     along({.none_means_all = true})},
    {{"prod.dim_int",
      "max.dim",
      "min.dim",
      "all.dim",
      "any.dim",
      "median.dim",
      "nanmedian.dim",
      "mode",
      "kthvalue",
      "topk",
      "sort",
      "sort.stable",
      "cumsum",
      "cumsum_",
      "cumprod",
      "cumprod_",
      "cummax",
      "cummin",
      "logcumsumexp",
      "_logcumsumexp",
      "flip",
      "_softmax",
      "_log_softmax",
      "_safe_softmax",
      "_softmax_backward_data",
      "_log_softmax_backward_data"},
     along({})},
    {{"glu", "glu_backward", "glu_jvp", "glu_backward_jvp", "_fft_c2c", "_fft_c2r", "_fft_r2c",
      "rot90"},
     along({.takes_scalars = false})},
    {{"argmax", "argmin", "aminmax"}, over_flattened},
    {{"all.dims", "any.dims"}, any_or_all},
    {{"roll"}, roll},
    {{"sum"}, whole("sum.dim_IntList")},
    {{"mean"}, whole("mean.dim")},
    {{"prod"}, whole("prod.dim_int")},
    {{"max"}, whole("amax")},
    {{"min"}, whole("amin")},
    {{"all"}, whole("all.dim")},
    {{"any"}, whole("any.dim")},
    {{"norm.Scalar"}, whole("norm.ScalarOpt_dim")},
    {{"norm.ScalarOpt_dtype"}, whole("norm.ScalarOpt_dim_dtype")},
    {{"count_nonzero"}, expand_kernel},
});

}  // namespace

}  // namespace torchext::rules
