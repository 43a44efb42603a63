#include "transforms/vmap/random.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "transforms/vmap/loop.h"

namespace torchext {
namespace {

// A generator's state is a tensor that no level or mode should see.
struct PlainTensors {
  Descend below_all;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

Tensor get_state(at::Generator generator) {
  PlainTensors plain;
  std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_state(at::Generator generator, const Tensor& state) {
  // A graph would hold the draws, and not this. Dynamo's first pass has only the fake mode.
  using Key = c10::impl::TorchDispatchModeKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !Modes::get_mode(Key::PROXY) && !Modes::get_mode(Key::FAKE),
      "vmap: randomness=\"same\" must rewind the generator here, for a chunk or for an operator "
      "that loops, and a traced graph cannot. Draw the numbers outside, and pass them in.");
  PlainTensors plain;
  std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

at::Generator generator_of(Values arguments) {
  std::optional<at::Device> device;
  for (const IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) {
      return argument.toGenerator();
    }
    if (argument.isDevice()) {
      device = argument.toDevice();
    } else if (!device && argument.isTensor() && argument.toTensor().defined()) {
      device = argument.toTensor().device();
    }
  }
  // A meta tensor draws nothing, and a fake one may name a device that this machine lacks.
  const bool exists = device && !device->is_cpu() && at::getAccelerator() == device->type() &&
                      at::accelerator::deviceCount() > 0;
  return at::globalContext().defaultGenerator(exists ? *device : at::kCPU);
}

bool draws(const OperatorHandle& op, Values arguments) {
  const std::string& name = op.operator_name().name;
  // A backward operator replays its forward's draws, and the other only picks a kernel.
  if (name.ends_with("_backward") || name == "aten::_fused_sdp_choice") {
    return false;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& called = op.schema().arguments()[i].name();
    const IValue& value = arguments[i];
    if ((called.starts_with("dropout") && value.isDouble() && value.toDouble() == 0) ||
        (called.starts_with("train") && value.isBool() && !value.toBool())) {
      return false;
    }
  }
  return true;
}

std::string refusal_to_draw(std::string_view what) {
  return c10::str(
      "vmap: ", what,
      " draws random numbers, but randomness=\"error\". Pass randomness=\"different\" for "
      "new numbers in each example, or randomness=\"same\" for the same in all. For "
      "dropout, model.eval() also switches it off.");
}

void Seeds::remember(at::Generator generator) {
  const WeakGenerator weak(generator.getIntrusivePtr());
  std::erase_if(states_, [](const auto& known) { return known.first.expired(); });
  if (std::ranges::any_of(states_, [&](const auto& known) { return known.first == weak; })) {
    return;
  }
  try {
    states_.emplace_back(weak, get_state(generator));
  } catch (const c10::Error&) {
    complete_ = false;
  }
}

void Seeds::rewind() const {
  for (const auto& [weak, state] : states_) {
    if (auto generator = weak.lock()) {
      set_state(at::Generator(std::move(generator)), state);
    }
  }
}

void draw_same(const Step& step, Call& call) {
  bool only_self_is_batched = true;
  for (size_t i = 1; i < call.arity(); ++i) {
    only_self_is_batched &= !call.operand(i).batched;
  }
  // These take nothing but the shape from their first argument, so one draw serves all.
  const bool fills = call.in_place() && !call.op.operator_name().name.starts_with("aten::rrelu");
  const bool copies_shape = call.op.operator_name().name.ends_with("_like");
  if (only_self_is_batched && (fills || (copies_shape && step.schema.written.empty()))) {
    const Operand self = call.operand(0);
    call[0] = self.value.new_empty_symint(self.shape());
    call.run();
    if (fills) {
      self.value.copy_(call.result());
    }
    return call.share_result(0);
  }
  if (step.rules.decomposition) {
    return call.decompose(step.rules.decomposition);
  }
  const at::Generator generator = generator_of(step.arguments());
  const Tensor state = get_state(generator);
  Loop(step, call).run([&] { set_state(generator, state); });
}

}  // namespace torchext
