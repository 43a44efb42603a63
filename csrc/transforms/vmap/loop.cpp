#include "transforms/vmap/loop.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <map>

#include "transforms/value/host.h"

namespace torchext {
namespace {

// The backward of cuDNN's and MIOpen's RNN overwrites this argument, and its schema does not say
// so.
bool is_scratch(const OperatorHandle& op, size_t argument) {
  return op.schema().arguments()[argument].name() == "reserve" &&
         op.operator_name().name.ends_with("_rnn_backward");
}

}  // namespace

Stack Loop::run_example(int64_t index) {
  const Values arguments = step_.arguments();
  Stack stack(arguments.begin(), arguments.end());
  std::vector<std::pair<Tensor, Shape>> written;
  size_t read = 0;
  for (size_t i = 0; i < stack.size(); ++i) {
    const bool writes = is_written(call_.op.schema().arguments()[i]);
    edit_tensors(stack[i], [&](Tensor& tensor) {
      const Wrapper* wrapper = step_.ours(tensor);
      if (!wrapper) {
        return;
      }
      const Tensor value = wrapper->value();
      if (!wrapper->batched()) {
        tensor = value;
      } else if (call_.batch_size == 0) {
        // A sum of nothing is zero, and keeps the example in the autograd graph.
        tensor = value.sum(0, /*keepdim=*/false, value.scalar_type());
      } else if (writes) {
        tensor = value.select(0, index);
        written.emplace_back(tensor, tensor.sym_sizes());
      } else {
        // One `unbind` has one backward; a `select` per example would fill a whole batch each.
        if (read == examples_.size()) {
          examples_.push_back(value.unbind(0));
        }
        tensor = examples_[read++][index];
      }
    });
    if (is_scratch(call_.op, i)) {
      edit_tensors(stack[i], [](Tensor& tensor) { tensor = tensor.clone(); });
    }
  }
  call_.op.callBoxed(&stack);
  for (const auto& [tensor, shape] : written) {
    if (tensor.sym_sizes() != SymIntArrayRef(shape)) {
      call_.separate("resizes an argument");
    }
  }
  return stack;
}

// One result, as every example gave it.
IValue Loop::gather(c10::ArrayRef<IValue> column) const {
  const IValue& first = column[0];
  const auto is_defined = [](const IValue& v) { return v.isTensor() && v.toTensor().defined(); };
  if (std::ranges::all_of(column, is_defined)) {
    std::vector<Tensor> tensors;
    std::map<std::vector<int64_t>, int64_t> shapes;
    std::vector<int64_t> keys;
    for (const IValue& item : column) {
      tensors.push_back(item.toTensor());
    }
    if (tensors[0].layout() != at::kStrided || tensors[0].is_nested()) {
      call_.separate("returns a sparse or nested tensor");
    }
    const auto same_shape = [&](const Tensor& t) {
      return t.sym_sizes() == tensors[0].sym_sizes();
    };
    if (!std::ranges::all_of(tensors, same_shape)) {
      for (const Tensor& tensor : tensors) {
        keys.push_back(shapes.try_emplace(tensor.sizes().vec(), shapes.size()).first->second);
      }
      call_.require_agreement(at::tensor(keys), "the shape of a result differs between examples");
      tensors.assign(tensors.size(), Tensor(tensors[0]));
    }
    return at::stack(tensors).narrow_symint(0, 0, call_.batch_size);
  }
  const auto like_first = [&](const IValue& item) {
    if (is_list_of_tensors(first)) {
      return item.toListRef().size() == first.toListRef().size();
    }
    return item.isTensor() || first.isTensor() ? !is_defined(item) && !is_defined(first)
                                               : item == first;
  };
  if (!std::ranges::all_of(column, like_first)) {
    call_.separate("returns a value that differs between examples");
  }
  if (!is_list_of_tensors(first)) {
    return first;
  }
  c10::impl::GenericList list(first.toList().elementType());
  for (size_t i = 0; i < first.toListRef().size(); ++i) {
    Stack items;
    for (const IValue& item : column) {
      items.push_back(item.toListRef()[i]);
    }
    list.push_back(gather(items));
  }
  return list;
}

void Loop::run(const std::function<void()>& before_each) {
  const Schema& schema = step_.schema;
  if (call_.batch_size == 0) {
    return run_on_nothing();
  }
  if (schema.is_view() || schema.reshapes_in_place) {
    call_.separate("makes a view and has no batching rule");
  }
  host().run_loop(call_.op, [&] {
    std::vector<Stack> columns(schema.result_count);
    for (int64_t i = 0, n = call_.batch_size.guard_int(__FILE__, __LINE__); i < n; ++i) {
      if (before_each) {
        before_each();
      }
      Stack results = run_example(i);
      for (size_t r = 0; r < columns.size(); ++r) {
        columns[r].push_back(std::move(results[r]));
      }
    }
    Stack results;
    for (size_t r = 0; r < columns.size(); ++r) {
      results.push_back(schema.returned[r] < 0 ? gather(columns[r]) : IValue());
    }
    call_.returns_all(std::move(results));
  });
}

void Loop::run_on_nothing() {
  Stack results = run_example(0);
  for (IValue& result : results) {
    result = gather(result);
  }
  call_.returns_all(std::move(results));
}

}  // namespace torchext
