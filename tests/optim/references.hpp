#pragma once

// What tests/fixtures/make_optimizer_fixtures.py recorded from other libraries.

#include "support/runs.hpp"
#include "zeropar/io/safetensors.hpp"

namespace test {

inline const zp::Safetensors& references() {
  static const zp::Safetensors file(ZEROPAR_FIXTURES "/optimizers.safetensors");
  return file;
}

inline Floats reference(const std::string& name, const zp::Safetensors& file = references()) {
  Floats values(file.shape(name));
  file.read(name, 0, values.size(), values.data());
  return values;
}

inline std::vector<Regression> recorded_batches(const zp::Safetensors& file = references()) {
  const Floats x = reference("x", file), y = reference("y", file);  // [steps, rows, size]
  const auto of_step = [](const Floats& all, Index step) {
    Floats one({all.shape()[1], all.shape()[2]});
    std::copy_n(all.data() + (step * one.size()), one.size(), one.data());
    return one;
  };
  std::vector<Regression> batches;
  batches.reserve(zp::detail::to_size(x.shape()[0]));
  for (Index step = 0; step < x.shape()[0]; ++step)
    batches.push_back({of_step(x, step), of_step(y, step)});
  return batches;
}

}  // namespace test
