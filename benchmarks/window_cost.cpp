// Both passes of causal attention at sequence 8,192, with a window of 512 as a share of none.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "zeropar/training.hpp"

namespace {

namespace zp = zeropar;
namespace kernels = zp::detail::kernels;
using zp::Index;

constexpr Index length = 8192, heads = 4, kv_heads = 2;

template <class T>
void measure(Index head_size) {
  const auto count = zp::detail::to_size(length * heads * head_size);
  const std::vector<T> x(count, zp::from_float<T>(0.25F));
  std::vector<T> out(count), dq(count), dk(count), dv(count);
  std::vector<float> log_sum_exp(length * heads);
  zp::Cpu::Stream stream{1, zp::detail::cpu::chosen_isa()};
  const kernels::AttentionShape shape{1, length, heads, kv_heads, head_size, 0.125F, true};
  const auto seconds = [&](std::int32_t window) {
    const kernels::AttentionDocuments seen{.window = window};
    const T* any = x.data();
    const auto start = std::chrono::steady_clock::now();
    stream.run(kernels::AttentionForward<T>{
        out.data(), log_sum_exp.data(), any, any, any, shape, {}, seen});
    stream.run(kernels::AttentionBackward<T>{dq.data(),
                                             dk.data(),
                                             dv.data(),
                                             any,
                                             any,
                                             any,
                                             any,
                                             out.data(),
                                             log_sum_exp.data(),
                                             shape,
                                             {},
                                             seen});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<double> shares(5);
  for (double& share : shares) share = seconds(512) / seconds(0);
  std::ranges::sort(shares);
  std::printf("| Heads of %ld, %s | %.2f (%.2f to %.2f) | 0.25 |\n", head_size,
              to_string(zp::dtype_of<T>).c_str(), shares[2], shares.front(), shares.back());
}

}  // namespace

int main() {
  std::puts(
      "| A window of 512 at sequence 8,192 | Of full attention's time | Goal |\n|---|---|--:|");
  measure<float>(64);
  measure<zp::BFloat16>(128);
}
