#pragma once

// What a run takes over from the checkpoint that it resumes.

#include <optional>
#include <string>
#include <vector>

#include "flags.hpp"

namespace train {

struct Resumption {
  Flags flags;  // Its `resume` is the very checkpoint, or empty for a new run.
  /// As the checkpoint has it, unless only the weights are taken or it has no description.
  std::optional<Run> earlier;
};

/// Parses the command line over the description in the checkpoint that it names, if it names one.
/// `gpus` is how many this process sees. Nothing if the command line only asked for help.
std::optional<Resumption> read_command(int argc, const char* const* argv, int (*gpus)());

/// A line for each setting that has another value now.
std::vector<std::string> changes(const Run& earlier, const Run& now);

}  // namespace train
