#include <cstring>

#include "kernel_trials.hpp"
#include "zeropar/training.hpp"

namespace train::check {
namespace {

namespace cpu = zp::detail::cpu;

class ReferenceStream {
 public:
  template <class Kernel>
  void run(const Kernel& kernel) {
    compute(workers_, kernel);
  }
  template <class T, class Out>
  void run(const kernels::Gemm<T, Out>& product) {
    builtin_gemm(workers_, product);
  }

  static void upload(void* to, const void* from, Index bytes) {
    std::memcpy(to, from, zp::detail::to_size(bytes));
  }
  static void download(void* to, const void* from, Index bytes) { upload(to, from, bytes); }
  static void synchronize() {}

 private:
  cpu::Workers workers_{1, cpu::Isa::portable};
};

}  // namespace

std::vector<Trial> reference_trials(const JobsKernels& job) {
  cpu::Device host({.threads = 1});
  zp::MemoryPool memory({[&](Index bytes) { return host.allocate(bytes); },
                         [&](void* data, Index bytes) { host.release(data, bytes); },
                         [&] { return host.describe(); }, host.capacity()});
  ReferenceStream stream;
  return try_kernels(stream, memory, job);
}

}  // namespace train::check
