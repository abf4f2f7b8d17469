// product_floor fp32|bf16 MODEL LAYERS TOKENS STEPS: the weight products of a step and nothing
// else. Prints the first rank's time for each step, in ms. MODEL is llama-small, on two ranks of
// one thread at once; or smollm2 or smollm2-frozen, on one rank of two threads.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "zeropar/training.hpp"

namespace {

namespace zp = zeropar;
using zp::Index;

struct Model {
  Index hidden, keys, inner, vocabulary;
  int ranks;
  bool trains;
};

struct Weight {
  Index out, in;
};

template <class T>
void time_steps(zp::Rank<zp::Cpu>& rank, const Model& model, Index layers, Index tokens,
                int steps) {
  const Index hidden = model.hidden, inner = model.inner, vocabulary = model.vocabulary;
  std::vector<Weight> weights{{vocabulary, hidden}};
  for (Index layer = 0; layer < layers; ++layer) {
    weights.insert(weights.end(), 2, {hidden, hidden});
    weights.insert(weights.end(), 2, {model.keys, hidden});
    weights.insert(weights.end(), {{inner, hidden}, {inner, hidden}, {hidden, inner}});
  }
  zp::Cpu::Stream& stream = rank.stream();
  const auto random = [&](Index count) {
    const Index period = std::min<Index>(count, 1 << 20);
    const zp::Buffer wide = rank.memory().allocate<float>(period);
    zp::Buffer values = rank.memory().allocate<T>(count);
    stream.run(zp::detail::kernels::Initialize{
        wide.data<float>(), period, 0, {}, 1, 1, zp::detail::kernels::Distribution::uniform, 1.0F});
    for (Index done = 0; done < count; done += period) {
      zp::detail::convert(stream, values.data<T>() + done, zp::dtype_of<T>, wide.data(),
                          zp::DType::fp32, std::min(period, count - done));
    }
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
      if (!model.trains) continue;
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
  const std::map<std::string, Model> models{{"llama-small", {512, 512, 2048, 8192, 2, true}},
                                            {"smollm2", {576, 192, 1536, 49152, 1, true}},
                                            {"smollm2-frozen", {576, 192, 1536, 49152, 1, false}}};
  zp::detail::require(
      words.size() == 5 && (words[0] == "fp32" || words[0] == "bf16") && models.contains(words[1]),
      "the arguments are fp32|bf16 llama-small|smollm2|smollm2-frozen LAYERS TOKENS STEPS");
  const Model& model = models.at(words[1]);
  const auto time = words[0] == "fp32" ? time_steps<float> : time_steps<zp::BFloat16>;
  zp::launch<zp::Cpu>(
      {.dp = model.ranks}, {.threads = 2 / model.ranks}, [&](zp::Rank<zp::Cpu>& rank) {
        time(rank, model, std::stol(words[2]), std::stol(words[3]), std::stoi(words[4]));
      });
} catch (const std::exception& error) {
  std::fprintf(stderr, "product_floor: %s\n", error.what());
  return 1;
}
