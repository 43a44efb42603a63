// Runs a fused kernel on torch's threads. See Note [Fusing] in the Python.
#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <chrono>
#include <thread>

#include "bindings/bindings.h"

namespace torchext {
namespace {

using Clock = std::chrono::steady_clock;
using Poll = bool (*)(void* launch, int64_t example);
// Returns 0, or a number that orders the failures by their examples.
using Kernel = int64_t (*)(const void* words, int64_t begin, int64_t end, Poll, void* launch);

struct Launch {
  // Only the thread that has called can run Python's handlers of signals.
  bool is_interrupted() {
    if (std::this_thread::get_id() == caller && !interrupted &&
        Clock::now() - polled > std::chrono::milliseconds(20)) {
      py::gil_scoped_acquire gil;
      interrupted = PyErr_CheckSignals() != 0;
      polled = Clock::now();
    }
    return interrupted;
  }

  // A loop never reaches an example after one that fails, though it might never end.
  static bool stops(void* context, int64_t example) {
    Launch& launch = *static_cast<Launch*>(context);
    return launch.is_interrupted() || (launch.failure && launch.failure >> 16 < example);
  }

  // The examples take unequal times, so each thread takes a few at a time, in order.
  void work() {
    ++working;
    for (int64_t begin; !failure && !is_interrupted() && (begin = next.fetch_add(step)) < size;) {
      if (const int64_t own = kernel(words, begin, std::min(begin + step, size), stops, this)) {
        std::lock_guard lock(mutex);
        failure = failure ? std::min(failure.load(), own) : own;
      }
    }
    --working;
    while (std::this_thread::get_id() == caller && working) {
      is_interrupted();
      std::this_thread::yield();
    }
  }

  const Kernel kernel;
  const void* const words;
  const int64_t size, step;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point polled = Clock::now();
  std::atomic<int64_t> next = 0, failure = 0, working = 0;
  std::atomic<bool> interrupted = false;
  std::mutex mutex;
};

int64_t run_kernel(uintptr_t address, const std::string& words, int64_t size) {
  const int64_t threads = at::get_num_threads();
  Launch launch{reinterpret_cast<Kernel>(address), words.data(), size,
                std::clamp<int64_t>(size / (16 * threads), 1, 256)};
  {
    py::gil_scoped_release no_gil;
    // `at::parallel_for` is inline, and has no threads unless we link an OpenMP of our own.
    const auto work = [](int64_t, int64_t, void* each) { static_cast<Launch*>(each)->work(); };
    torch_parallel_for(0, std::min(threads, size), 1, work, &launch);
  }
  if (launch.interrupted) {
    throw py::error_already_set();
  }
  return launch.failure;
}

}  // namespace

void bind_kernels(py::module_& m) {
  m.def("run_kernel", run_kernel);
}

}  // namespace torchext
