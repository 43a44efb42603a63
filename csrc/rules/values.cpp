// Operators whose result is a Python value, or has a shape that depends on the data.
#include <ATen/ops/isclose.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

constexpr const char* kValueDiffers = "the examples differ in a value that is read";

// `values` has one element for each example.
at::Scalar agreed(const Call& call, const Tensor& values) {
  call.require_agreement(values, kValueDiffers);
  return values.select(0, 0).item();
}

Tensor only_element(const Call& call) {
  const Operand self = call.operand(0);
  TORCH_CHECK(c10::multiply_integers(self.shape()) == 1, "a tensor of shape ", self.shape(),
              " has no single value, and is neither true nor false");
  return self.value.reshape_symint({call.batch_size});
}

void item(Call& call) {
  call.returns(agreed(call, only_element(call)));
}

// Examples need only agree on being zero or not.
void is_nonzero(Call& call) {
  call.returns(agreed(call, only_element(call).ne(0)).toBool());
}

void all_in_each(Call& call, const Tensor& matches) {
  call.returns(agreed(call, flatten_examples(matches).all(1)).toBool());
}

void equal(Call& call) {
  if (call.operand(0).shape() != call.operand(1).shape()) {
    return call.returns(false);
  }
  all_in_each(call, call.batched(0).eq(call.batched(1)));
}

void allclose(Call& call) {
  broadcast_operands(call);
  all_in_each(call, at::isclose(call[0].toTensor(), call[1].toTensor(), call[2].toDouble(),
                                call[3].toDouble(), call[4].toBool()));
}

void nonzero(Call& call) {
  Tensor self = call.batched(0);
  if (!call.require_agreement(flatten_examples(self).ne(0).sum(1),
                              "the examples differ in how many elements a mask selects")) {
    self = self.narrow(0, 0, 1).expand_as(self);
  }
  // Sorted by example, whose number is the first column: (B*N),(1+D) -> B,N,D
  call.returns(split_out(self.nonzero().slice(1, 1), 0, call.batch_size));
}

// torch's own argument checks: a loop would stop if any example failed.
Rule check_passing_on(bool passing) {
  return [passing](Call& call) {
    call.run();
    call.share_result(0);
    call.decides_check(call.result(), passing);
  };
}

void assert_true(Call& call) {
  call[0] = only_element(call).all();
  call.run();
}

void check_linalg_errors(Call& call) {
  call[2] = false;  // No longer a single matrix.
  call.run();
}

void is_same_size(Call& call) {
  call.returns(call.operand(0).shape() == call.operand(1).shape());
}

const RegisterRules value_rules({
    {{"_local_scalar_dense"}, item},
    {{"is_nonzero"}, is_nonzero},
    {{"equal"}, equal},
    {{"allclose"}, allclose},
    {{"nonzero"}, nonzero},
    {{"_is_all_true"}, check_passing_on(true)},
    {{"_is_any_true"}, check_passing_on(false)},
    {{"_assert_async", "_assert_async.msg"}, assert_true},
    {{"_linalg_check_errors"}, check_linalg_errors},
    {{"is_same_size"}, is_same_size},
    {{"is_pinned", "record_stream"}, unchanged},
    {{"_assert_tensor_metadata"}, expand_kernel},
});

}  // namespace
}  // namespace torchext::rules
