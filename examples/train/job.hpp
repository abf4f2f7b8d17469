#pragma once

#include <memory>
#include <optional>

#include "flags.hpp"
#include "zeropar/models/llama_folder.hpp"
#include "zeropar/train/token_samples.hpp"

namespace train {

/// A run's model and data, opened and checked before any rank starts.
struct Job {
  explicit Job(const Flags& requested);

  /// The positions in `samples` that a step, counted from 0, trains on.
  zeropar::Range samples_of(Index step) const;

  Flags flags;
  zeropar::LlamaConfig config;
  std::optional<zeropar::Safetensors> weights;
  zeropar::TokenFiles files;
  zeropar::TokenSamples samples;
  Index samples_per_step;
  Index total_samples;

  Index steps() const { return (total_samples + samples_per_step - 1) / samples_per_step; }
};

}  // namespace train
