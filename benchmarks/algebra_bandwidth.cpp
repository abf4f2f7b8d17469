// The memory-bound kernels of the tensor algebra on one thread, as shares of a plain copy's
// bandwidth. The arrays are far larger than the caches.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "zeropar/training.hpp"

namespace {

namespace zp = zeropar;
namespace kernels = zp::detail::kernels;
namespace functions = zp::detail::functions;
using zp::Index;

constexpr Index samples = 32, length = 1024, hidden = 1024, rows = samples * length;
constexpr Index n = rows * hidden;

template <class T>
class Bench {
 public:
  void run_all() {
    T *y = arrays_[0].data(), *a = arrays_[1].data(), *b = arrays_[2].data();
    const auto dense = kernels::MapLayout::dense(n);
    const auto unary = [&](const char* name, auto function) {
      measure(name, 2, kernels::map_values(function, dense, y, a));
    };
    measure("a - b", 3, kernels::map_values(functions::Sum{-1.0F}, dense, y, a, b));
    measure("a / b", 3, kernels::map_values(functions::Quotient{}, dense, y, a, b));
    measure("the gradients of a * b", 5,
            kernels::map_gradients(functions::Product{}, dense, {y, arrays_[3].data()},
                                   arrays_[4].data(), a, b));
    measure("x + a vector", 2,
            kernels::map_values(functions::Sum{},
                                kernels::MapLayout::matrix(rows, hidden, {hidden, hidden, 0}), y, a,
                                b));
    measure("where", 4,
            kernels::map_values(functions::Choice{}, dense, y, a, b, arrays_[3].data()));
    unary("exp", functions::Exp{});
    unary("log", functions::Log{});
    unary("sqrt", functions::Sqrt{});
    unary("gelu_exact", functions::ExactGelu{});
    unary("softplus", functions::Softplus{});
    measure("sum over features", 1, kernels::ReduceRows<T>{{}, y, a, rows, hidden, false});
    measure("max over features", 1, kernels::ReduceRows<T>{{}, y, a, rows, hidden, true});
    measure("sum over positions", 1,
            kernels::ReduceColumns<T>{y, a, samples, length, hidden, false});
    measure("softmax", 2, kernels::SoftmaxRows<T>{{}, a, rows, hidden, y});
    measure("softmax's gradient", 3,
            kernels::SoftmaxGradients<T>{{}, y, nullptr, a, b, rows, hidden, false});
    measure("transpose of positions and features", 2,
            kernels::Transpose<T>{y, a, samples, length, 1, hidden});
    const zp::Shape by_head{samples, hidden / 64, length, 64};
    const std::array swapped{kernels::strides_of(by_head, 4),
                             kernels::Strides{length * hidden, 64, hidden, 1}};
    measure("transpose of heads and positions", 2,
            kernels::map_multiple(kernels::MapLayout::of(by_head, swapped), y, a));
    measure("concatenate or pad along the features", 1,
            zp::detail::Window<T>({rows, hidden}, 1, {0, hidden / 2}).insert(y, a));
    measure("slice of half the features", 1,
            zp::detail::Window<T>({rows, hidden}, 1, {0, hidden / 2}).extract(y, a));
  }

 private:
  template <class Kernel>
  double seconds_of(const Kernel& kernel) {
    const auto start = std::chrono::steady_clock::now();
    stream_.run(kernel);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  /// The median of seven rounds, each of which also times the copy.
  template <class Kernel>
  void measure(const char* name, int passes, const Kernel& kernel) {
    std::vector<double> shares(7);
    for (double& share : shares) {
      const double copy =
          seconds_of(kernels::Copy{arrays_[3].data(), arrays_[4].data(), n * zp::bytes_of<T>});
      share = passes * copy / (2 * seconds_of(kernel));
    }
    std::ranges::sort(shares);
    std::printf("| %s | %s | %.0f%% |\n", name, to_string(zp::dtype_of<T>).c_str(),
                100 * shares[3]);
  }

  std::vector<std::vector<T>> arrays_{5, std::vector<T>(n, zp::from_float<T>(0.5F))};
  zp::Cpu::Stream stream_{1, zp::detail::cpu::chosen_isa()};
};

}  // namespace

int main() {
  std::puts("| Kernel | Dtype | Of a copy's bandwidth |\n|---|---|--:|");
  Bench<float>().run_all();
  Bench<zp::BFloat16>().run_all();
}
