#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "design.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/models/model_export.hpp"
#include "zeropar/models/peft_import.hpp"
#include "zeropar/train/data/loader.hpp"
#include "zeropar/train/data/token_samples.hpp"
#include "zeropar/train/deepspeed/settings.hpp"
#include "zeropar/train/trainer/options.hpp"

namespace train {

/// Token files, and the samples of them.
struct Corpus {
  Corpus(const std::vector<std::string>& paths, Index vocabulary, Index length,
         zeropar::LastSample last)
      : files(paths, vocabulary), samples(files, length, last) {}
  Corpus(const Corpus&) = delete;
  Corpus& operator=(const Corpus&) = delete;
  ~Corpus() = default;

  zeropar::TokenFiles files;
  zeropar::TokenSamples samples;
};

/// A run's model, data and settings, opened and checked before any rank starts.
struct Job : Design {
  /// `precision` is the back end's favourite.
  Job(const Flags& requested, zeropar::DType precision);

  zeropar::LaunchOptions launch_options() const;
  void print_summary(const std::deque<zeropar::ParameterRecord>& parameters,
                     const std::string& device, Index state_bytes) const;

  Corpus data;
  std::optional<Corpus> held_out;
  zeropar::deepspeed::Settings settings;
  zeropar::LoaderOptions loading;
  zeropar::TrainerOptions training;
  zeropar::ExportOptions exporting;
  std::vector<std::string> warnings;
};

}  // namespace train
