// A CUDA device in the CPU's memory, for a build of torch that has none. See __init__.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <set>

namespace {

using at::Tensor;
using c10::Device, c10::DispatchKey, c10::IValue, c10::OperatorHandle, c10::Stack, c10::Stream;

const Device kDevice(c10::kCUDA, 0);

// ---- Streams, memory and generators

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream = 0;
std::atomic<int64_t> reads = 0, uploads = 0;
std::atomic<bool> capturing = false;

void transfer(std::atomic<int64_t>& count, const std::string& op) {
  ++count;
  TORCH_CHECK(!capturing, "CUDA error: ", op, " is not permitted when a stream is capturing");
}

Stream stream(c10::StreamId id) {
  return Stream(Stream::UNSAFE, kDevice, id);
}

// Every kernel ends before its call returns, so there is nothing to wait for.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(++last_stream); }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  bool isStreamCapturing(const Stream&) const override { return capturing; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = c10::GetDefaultCPUAllocator()->allocate(bytes);
    data.unsafe_set_device(kDevice);
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    TORCH_CHECK(current_stream == 0, "copy-on-write's cudaMemcpy would not wait for this stream");
    default_copy_data(to, from, bytes);
  }
} memory;

struct Generator final : c10::GeneratorImpl {
  explicit Generator(at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(kDevice, c10::DispatchKeySet(DispatchKey::CUDA)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(host.clone()); }

  at::Generator host;
};

const at::Generator& default_generator = *new at::Generator(at::make_generator<Generator>());

at::Generator& on_host(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator");
  return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->host;
}

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator;
  }
  // Python has no other way to the default one, and so asks first for that.
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    static bool is_first = true;
    return std::exchange(is_first, false) ? default_generator : at::make_generator<Generator>();
  }
};

// ---- Kernels

template <class Edit>
void edit_tensors(IValue& value, Edit&& edit) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = edit(value.toTensor());
  } else if (value.isList()) {
    auto items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) {
      IValue item = items.get(i);
      edit_tensors(item, edit);
      items.set(i, item);
    }
    value = items;
  }
}

void take_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

Tensor alias(const Tensor& like, c10::Storage storage) {
  const DispatchKey key = storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                           c10::DispatchKeySet(key), like.dtype());
  take_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The CPU's kernels draw from its own generator, so the device's takes that one's place.
void run_on_host(const OperatorHandle& op, Stack& stack) {
  static std::recursive_mutex drawing;
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
    return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  }
  const auto swap_states = [] {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor state = cpu.get_state();
    cpu.set_state(on_host(default_generator).get_state());
    on_host(default_generator).set_state(state);
  };
  std::lock_guard lock(drawing);
  swap_states();
  const auto swap_back = c10::make_scope_exit(swap_states);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

// One call, on the CPU's aliases of the device's memory.
class Launch {
 public:
  Launch(const OperatorHandle& op, Stack& stack);

  // As a graph does it: through pointers, which no version counter sees.
  void repeat() {
    Stack again = arguments_;
    run_on_host(op_, again);
    size_t next = 0;
    for (IValue& result : again) {
      edit_tensors(result, [&](const Tensor& tensor) {
        if (tensor._is_zerotensor()) {
          return tensor;
        }
        const Tensor& first = results_[next++];
        return first.is_alias_of(tensor) ? tensor : first.copy_(tensor);
      });
    }
  }

  // A captured call has no effect until it is replayed.
  void undo() {
    for (const auto& [tensor, before] : overwritten_) {
      tensor.copy_(before);
    }
  }

 private:
  Tensor to_host(const Tensor& tensor, bool is_written);
  Tensor to_device(const Tensor& result);
  void check_host_tensor(const Tensor& tensor, const c10::Argument& argument, bool is_written);

  OperatorHandle op_;
  Stack arguments_;
  std::vector<Tensor> results_;
  // The device's and the host's.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> written_, overwritten_;
};

void Launch::check_host_tensor(const Tensor& tensor, const c10::Argument& argument,
                               bool is_written) {
  const std::string& name = op_.operator_name().name;
  if (name == "aten::copy_" || (argument.name() == "indices" && name.find("index") != name.npos)) {
    return transfer(is_written ? reads : uploads, name);
  }
  TORCH_CHECK((tensor.dim() == 0 && !is_written) || name.starts_with("aten::_ctc_loss"), name,
              ": Expected all tensors to be on the same device, but ", argument.name(), " is on ",
              tensor.device());
}

Tensor Launch::to_host(const Tensor& tensor, bool is_written) {
  if (tensor._is_zerotensor()) {
    return at::zeros(tensor.sizes(), tensor.dtype());
  }
  const c10::Storage& own = tensor.storage();
  void* data = is_written ? own.mutable_data() : const_cast<void*>(own.data());
  auto found = std::ranges::find_if(storages_, [&](const auto& pair) {
    return pair.first.is_alias_of(own) && pair.second.data() == data;
  });
  if (found == storages_.end()) {
    found = storages_.emplace(
        found, own,
        c10::Storage({}, own.nbytes(), {data, c10::kCPU}, c10::GetCPUAllocator(), own.resizable()));
  }
  const Tensor host = alias(tensor, found->second);
  if (is_written) {
    written_.emplace_back(tensor, host);
    if (capturing && host.numel()) {
      overwritten_.emplace_back(host, host.clone());
    }
  }
  return host;
}

// Moves memory that the kernel has allocated to `device`, and leaves `host` a pointer to it.
void hand_over(const c10::Storage& host, const c10::Storage& device) {
  c10::DataPtr data = host.set_data_ptr({host.mutable_data(), c10::kCPU});
  data.unsafe_set_device(kDevice);
  device.set_data_ptr(std::move(data));
  device.set_nbytes(host.nbytes());
}

Tensor Launch::to_device(const Tensor& result) {
  TORCH_CHECK_NOT_IMPLEMENTED(result.has_storage() && !result.is_nested(),
                              "the simulated device has no SparseCUDA or NestedTensorCUDA");
  if (result._is_zerotensor()) {
    static at::native::ZeroTensorAllocator nothing(kDevice);
    const c10::DispatchKeySet keys({DispatchKey::CUDA, DispatchKey::ZeroTensor});
    return at::detail::empty_generic(result.sizes(), &nothing, keys, result.scalar_type(), {});
  }
  results_.push_back(result);
  for (const auto& [tensor, host] : written_) {
    if (host.is_same(result)) {
      return tensor;
    }
  }
  for (const auto& [own, host] : storages_) {
    if (host.is_alias_of(result.storage())) {
      return alias(result, own);
    }
  }
  const c10::Storage own({}, 0, &memory, /*resizable=*/true);
  hand_over(result.storage(), own);
  storages_.emplace_back(own, result.storage());
  return alias(result, own);
}

Launch::Launch(const OperatorHandle& op, Stack& stack) : op_(op) {
  const auto& declared = op.schema().arguments();
  const std::string& name = op.operator_name().name;
  arguments_ = torch::jit::pop(stack, declared.size());
  // Indexing has a shape to read only if it is given a mask.
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index");
  for (size_t i = 0; i < declared.size(); ++i) {
    IValue& value = arguments_[i];
    const bool is_written = (declared[i].alias_info() && declared[i].alias_info()->isWrite()) ||
                            declared[i].name().starts_with("running_");
    value = value.isDevice()      ? IValue(Device(c10::kCPU))
            : value.isGenerator() ? IValue(on_host(value.toGenerator()))
                                  : value;
    edit_tensors(value, [&](const Tensor& tensor) {
      waits |= declared[i].name() == "indices" && tensor.scalar_type() == at::kBool;
      if (tensor.is_cuda()) {
        return to_host(tensor, is_written);
      }
      check_host_tensor(tensor, declared[i], is_written);
      if (is_written) {
        written_.emplace_back(tensor, tensor);
      }
      // A graph holds the number, and not its address.
      return capturing && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone()
                                                                             : tensor;
    });
  }
  if (waits) {
    transfer(reads, name);
  }
  Stack results = arguments_;
  run_on_host(op, results);
  for (const auto& [tensor, host] : written_) {
    if (tensor.storage().nbytes() < host.storage().nbytes()) {
      hand_over(host.storage(), tensor.storage());
    }
    if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
      take_layout(tensor, host);
    }
  }
  for (IValue& result : results) {
    edit_tensors(result, [&](const Tensor& tensor) { return to_device(tensor); });
    stack.push_back(std::move(result));
  }
  written_.clear();
}

std::deque<std::vector<Launch>>& graphs = *new std::deque<std::vector<Launch>>();

// What the CPU's kernel calls is no business of a transform's, a region's or a mode's.
c10::impl::ForceDispatchKeyGuard only_the_backend() {
  c10::impl::PODLocalDispatchKeySet keys{};
  keys.set_included(c10::default_included_set);
  keys.set_excluded(c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  return c10::impl::ForceDispatchKeyGuard(keys);
}

void launch(const OperatorHandle& op, Stack* stack) {
  const auto keys = only_the_backend();
  Launch done(op, *stack);
  if (capturing) {
    graphs.back().push_back(std::move(done));
  }
}

// These touch no element, so the CPU's kernels serve any device.
void change_metadata(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// The memory-efficient kernel, in kernels.py, wherever the real one would serve.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>&, double dropout, bool, std::optional<double>,
                         bool) {
  const auto fits = [&](const Tensor& x) {
    return x.dim() == 4 && x.sym_numel() > 0 && x.sym_size(3) % 8 == 0 && x.sym_stride(3) == 1 &&
           x.sym_size(0) == query.sym_size(0) && x.sym_size(1) == query.sym_size(1);
  };
  const bool is_fused = at::globalContext().userEnabledMemEfficientSDP() && !dropout &&
                        query.scalar_type() != at::kDouble && fits(query) && fits(key) &&
                        fits(value);
  return static_cast<int64_t>(is_fused ? at::SDPBackend::efficient_attention
                                       : at::SDPBackend::math);
}

void register_kernels() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  static torch::Library library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, 0);
  // Composites that choose a kernel by the device.
  const std::set<std::string> whole{"aten::copy_", "aten::convolution", "aten::_convolution",
                                    "aten::convolution_backward"};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA) ||
        !(op->hasKernelForDispatchKey(DispatchKey::CPU) || whole.contains(name.name))) {
      continue;
    }
    const auto& results = op->schema().returns();
    const bool is_view =
        !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    library.impl(c10::toString(name).c_str(),
                 is_view || op->hasTag(at::Tag::inplace_view) || name.name == "aten::is_set_to"
                     ? torch::CppFunction::makeFromBoxedFunction<change_metadata>()
                     : torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}

}  // namespace

extern "C" {

void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard());
  c10::SetAllocator(c10::kCUDA, &memory);
  // torch has already made its hooks, which have no state, and keeps them for good.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  register_kernels();
}

int count_reads() {
  return reads;
}

int count_uploads() {
  return uploads;
}

int begin_capture() {
  graphs.emplace_back();
  capturing = true;
  return graphs.size() - 1;
}

void end_capture() {
  const auto keys = only_the_backend();
  capturing = false;
  std::for_each(graphs.back().rbegin(), graphs.back().rend(), std::mem_fn(&Launch::undo));
}

int is_capturing() {
  return capturing;
}

void replay(int graph) {
  const auto keys = only_the_backend();
  std::ranges::for_each(graphs[graph], &Launch::repeat);
}
}
