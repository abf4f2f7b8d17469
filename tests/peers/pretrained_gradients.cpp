// pretrained_gradients vit|whisper FOLDER REFERENCE BOUND: at tp=2, the loss and each gradient must
// be those in the safetensors file REFERENCE, which also has the inputs. BOUND is relative.

#include <cmath>
#include <cstdio>
#include <string>

#include "support/pretrained.hpp"

namespace zp = zeropar;

template <class Case>
bool agrees(const std::string& folder, const zp::Safetensors& reference, double bound) {
  bool passes = false;
  zp::launch<zp::Cpu>({.tp = 2}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<>, typename Case::Model>(rank, zp::AdamW{},
                                                                      pretrained::Config(folder));
    zp::load_model(engine, folder);
    const zp::StepReport report = engine.step(Case::batch(reference), Case{});
    const double expected = test::stored_floats(reference, "loss")[0], loss = report.loss();
    // A gradient that is zero in theory, such as that of a key's bias, is all rounding.
    const double floor = 1e-3 * double{report.grad_norm()};
    double worst = 0.0;
    for (const zp::ParameterRecord& record : engine.parameters()) {
      if (!record.trainable) continue;
      const auto ours = engine.gradient(record.name),
                 theirs = test::stored_floats(reference, record.name);
      double gap = 0.0, size = 0.0;
      for (zp::Index i = 0; i < ours.size(); ++i) {
        gap += std::pow(ours[i] - theirs[i], 2);
        size += std::pow(theirs[i], 2);
      }
      const double error = std::sqrt(gap) / (std::sqrt(size) + floor);
      if (!(error <= worst)) worst = error;
    }
    if (rank.index() != 0) return;
    std::printf("loss %.6f against %.6f; the gradients are at most %.1e apart\n", loss, expected,
                worst);
    passes = std::abs(loss - expected) <= 1e-5 * expected && worst <= bound;
  });
  return passes;
}

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const zp::Safetensors reference(argv[3]);
  const double bound = std::stod(argv[4]);
  const bool passes = std::string(argv[1]) == "vit"
                          ? agrees<test::VitCase>(argv[2], reference, bound)
                          : agrees<test::WhisperCase>(argv[2], reference, bound);
  return passes ? 0 : 1;
}
