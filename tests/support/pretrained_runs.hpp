#pragma once

#include "support/pretrained.hpp"
#include "support/runs.hpp"

namespace test {

/// Two steps of a fixture's model on its reference inputs.
template <class Case, class B, class Precision = zp::Fp32>
Run pretrained_on(const std::string& fixture, const Layout& layout) {
  const std::string folder = ZEROPAR_FIXTURES "/" + fixture;
  const auto batch = Case::batch(zp::Safetensors(folder + "/reference.safetensors"));
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, folder);
    return train(rank, engine, std::vector{batch, batch}, Case{});
  };
  return run_on<typename Case::Model, Precision, B>(layout, {.epsilon = 1e-4F}, body,
                                                    pretrained::Config(folder));
}

inline void check_like_transformers(const Run& run, const std::string& fixture) {
  const zp::Safetensors file(ZEROPAR_FIXTURES "/" + fixture + "/reference.safetensors");
  Named expected;
  for (const std::string& name : file.names()) {
    if (name.find('.') != std::string::npos) expected[name] = stored_floats(file, name);
  }
  CHECK(run.losses[0] == doctest::Approx(stored_floats(file, "loss")[0]).epsilon(1e-5));
  check_gradients(run.gradients, expected);
}

}  // namespace test
