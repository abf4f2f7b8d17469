#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "corpus.hpp"
#include "design.hpp"
#include "processes.hpp"
#include "resumption.hpp"
#include "settings.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/data/loader.hpp"
#include "zeropar/huggingface/model_export.hpp"
#include "zeropar/huggingface/peft_import.hpp"
#include "zeropar/train/trainer/options.hpp"

namespace train {

/// The training samples. A run that takes no step needs none, but tries its weights on a made-up
/// one.
struct TrainingSamples {
  std::optional<Corpus> corpus;
  zeropar::PackedTokens made_up;

  Index size() const { return corpus ? corpus->size() : zeropar::Mesh::max_ranks; }
  zeropar::PackedTokens operator[](Index i) const { return corpus ? (*corpus)[i] : made_up; }
  std::string identity() const { return corpus ? corpus->identity() : "no data"; }
};

inline Packing packing_for(const zeropar::TokenFiles& files) {
  return files.has_masked_examples() ? Packing::documents : Packing::stream;
}

/// A run's model, data and settings, opened and checked before any rank starts.
struct Job : Design {
  /// `precision` is the back end's favourite.
  Job(const Resumption& requested, zeropar::DType precision);

  bool exports() const { return !flags.outputs.export_to.empty(); }
  bool exports_adapter() const {
    return exports() && flags.layout.lora && !flags.outputs.export_merged;
  }
  /// The ids of a line for --generate. Throws on a word that is none of the model's.
  std::vector<zeropar::Token> prompt_in(const std::string& line) const;
  void print_summary(const std::deque<zeropar::ParameterRecord>& parameters,
                     const std::string& device, Index state_bytes) const;

  TrainingSamples data;
  std::optional<Corpus> held_out;
  ResolvedSettings settings;
  zeropar::LoaderOptions loading;
  zeropar::TrainerOptions training;
  zeropar::ExportOptions exporting;
  // Than the checkpoint does.
  bool names_another_model = false, names_another_teacher = false, names_another_seed = false;
  std::vector<std::string> warnings;
  std::vector<std::string> notices;  // of what a resume changes

 private:
  void open_data();
  void check_export();
  void describe(const std::optional<Run>& earlier);
};

}  // namespace train
