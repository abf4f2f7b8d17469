#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../train/design.hpp"
#include "zeropar/train/planner/search.hpp"

namespace plan {

namespace zp = zeropar;
using zp::Index;

/// What the flags ask about.
struct Question : train::Design {
  /// `known` takes the place of --hardware, for `train --mesh auto`.
  explicit Question(const train::Flags& requested, const std::optional<zp::Hardware>& known = {});

  /// Of `--memory` or the hardware, in bytes.
  std::optional<double> memory() const;
  std::string model_name() const;
  /// As `train` takes it.
  std::string flags_of(const zp::LayoutChoice& choice) const;
  std::string policy_of(const zp::LayoutChoice& choice) const;
  bool splits_sequence(const zp::LayoutChoice& choice) const;

  std::optional<zp::Hardware> hardware;
  bool on_cpu;
  zp::deepspeed::Settings settings;
};

struct Answer {
  /// The layout of the flags, the fastest of a search, or else its nearest miss.
  zp::LayoutChoice choice;
  zp::DryRun run;
  std::optional<zp::Estimate> estimate;
  std::optional<zp::SearchResult> search;
  /// If it does not fit: by how much, and what would help.
  std::string shortfall;
};

Answer answer(const Question& question);

/// Builds the engine and takes its steps.
void take_steps(const Question& question, const zp::LayoutChoice& choice, zp::Rank<zp::Meta>& rank);

std::string as_text(const Question& question, const Answer& answer);
std::string as_json(const Question& question, const Answer& answer);
std::string as_page(const Question& question, const Answer& answer);

}  // namespace plan
