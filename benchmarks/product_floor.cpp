// product_floor fp32|bf16 LAYERS TOKENS STEPS: the weight products of llama-small's step and
// nothing else, on two ranks at once. Prints the first rank's time for each step, in ms.

#include <chrono>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "zeropar/training.hpp"

namespace {

namespace zp = zeropar;
using zp::Index;

constexpr Index hidden = 512, inner = 2048, vocabulary = 8192;

struct Weight {
  Index out, in;
};

template <class T>
void time_steps(zp::Rank<zp::Cpu>& rank, Index layers, Index tokens, int steps) {
  std::vector<Weight> weights{{vocabulary, hidden}};
  for (Index layer = 0; layer < layers; ++layer) {
    weights.insert(weights.end(), 4, {hidden, hidden});
    weights.insert(weights.end(), {{inner, hidden}, {inner, hidden}, {hidden, inner}});
  }
  zp::Cpu::Stream& stream = rank.stream();
  const auto random = [&](Index count) {
    const zp::Buffer wide = rank.memory().allocate<float>(count);
    zp::Buffer values = rank.memory().allocate<T>(count);
    stream.run(zp::detail::kernels::Initialize{
        wide.data<float>(), count, 0, {}, 1, 1, zp::detail::kernels::Distribution::uniform, 1.0F});
    zp::detail::convert(stream, values.data(), zp::dtype_of<T>, wide.data(), zp::DType::fp32,
                        count);
    return values;
  };
  // All layers share their arrays, so the floor has a warmer cache than any real step.
  const zp::Buffer x = random(tokens * inner), dx = random(tokens * inner);
  const zp::Buffer y = random(tokens * vocabulary), w = random(vocabulary * hidden);
  const zp::Buffer dw = rank.memory().allocate<float>(vocabulary * hidden);
  for (int step = 0; step < steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    for (const auto [out, in] : weights) {
      using zp::detail::kernels::Gemm;
      stream.run(Gemm<T, T>{y.data<T>(), x.data<T>(), w.data<T>(), tokens, out, in, false, true});
      stream.run(Gemm<T, T>{dx.data<T>(), y.data<T>(), w.data<T>(), tokens, in, out});
      stream.run(Gemm<T, float>{dw.data<float>(), y.data<T>(), x.data<T>(), out, in, tokens, true});
    }
    rank.first_text("", "the end of a step");
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (rank.index() == 0) std::printf("%.3f\n", time.count());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  zp::detail::require(words.size() == 4 && (words[0] == "fp32" || words[0] == "bf16"),
                      "the arguments are fp32|bf16 LAYERS TOKENS STEPS");
  zp::launch<zp::Cpu>({.dp = 2}, {.threads = 1}, [&](zp::Rank<zp::Cpu>& rank) {
    (words[0] == "fp32" ? time_steps<float> : time_steps<zp::BFloat16>)(rank, std::stol(words[1]),
                                                                        std::stol(words[2]),
                                                                        std::stoi(words[3]));
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "product_floor: %s\n", error.what());
  return 1;
}
