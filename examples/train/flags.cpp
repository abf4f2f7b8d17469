#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <stdexcept>
#include <utility>

#include "flag_groups.hpp"
#include "mesh_flags.hpp"
#include "plan_flags.hpp"
#include "zeropar/core/edit_distance.hpp"

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

std::pair<std::string, std::string> parse_tensor(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == text.size())
    throw std::runtime_error(concat("--tensor ", text, ": write it as NAME=FILE.npy"));
  return {text.substr(0, equals), text.substr(equals + 1)};
}

void parse_offload(const std::vector<std::string>& parts, Flags& flags) {
  if (parts.empty()) return;
  for (const char* part : offloadable) {
    flags.keys.push_back({"--offload", concat("zero_optimization.offload_", part, ".device"),
                          std::ranges::count(parts, part) > 0 ? "cpu" : "none"});
  }
}

/// They would have no effect on --generate.
void refuse_flags_of_training(const CLI::App& app) {
  for (const CLI::Option* option : app.parse_order()) {
    const std::string name = option->get_name();
    const bool applies =
        zp::detail::matches_any({"Layout", "CUDA", "DeepSpeed config", ""}, option->get_group()) ||
        zp::detail::matches_any({"--generate", "--model", "--from-scratch", "--tensor", "--seed",
                                 "--experts", "--lora", "--adapter", "--resume", "--weights-only"},
                                name);
    if (!applies) throw std::runtime_error(concat("--generate excludes ", name, " (see --help)"));
  }
}

/// Only the first stray word is named, because those after it are usually its values.
[[noreturn]] void refuse_stray_word(const CLI::App& app) {
  const std::string word = app.remaining().at(0);
  if (!word.starts_with('-'))
    throw std::runtime_error(concat("\"", word, "\" belongs to no flag (see --help)"));
  const std::string flag = word.substr(0, word.find('='));
  std::string nearest;
  std::size_t least = 1 + (flag.size() / 3);  // A flag that differs more is no likely slip.
  for (const CLI::Option* option : app.get_options()) {
    const std::size_t distance = zp::detail::edit_distance(flag, option->get_name());
    if (distance >= least || option->get_group().empty()) continue;
    least = distance;
    nearest = option->get_name();
  }
  throw std::runtime_error(
      concat("there is no flag ", flag,
             nearest.empty() ? " (see --help)" : "; did you mean " + nearest + "?"));
}

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv, Program program,
                                 const Run& earlier) {
  Flags flags;
  static_cast<Run&>(flags) = earlier;
  CLI::App app(
      "Trains a Llama, Qwen, Gemma, Phi, Mixtral, GPT or the like with ZeRO and any mix of the "
      "parallel axes.",
      std::filesystem::path(argv[0]).filename());
  app.get_formatter()->column_width(34);
  app.option_defaults()->take_last();
  RawFlags raw;
  declare_flags({app, flags}, raw, program);
  if (program == Program::plan) adapt_for_plan(app, flags.plan.emplace());

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return std::nullopt;
  } catch (const CLI::CallForVersion& version) {
    std::puts(version.what());
    return std::nullopt;
  } catch (const CLI::ExtrasError&) {
    refuse_stray_word(app);
  } catch (const CLI::ParseError& error) {
    throw std::runtime_error(concat(error.what(), " (see --help)"));
  }
  for (const CLI::Option* option : app.parse_order()) flags.named.insert(option->get_name());
  // A check promises its answer within a minute, also if a link is dead.
  if (flags.check && !flags.names("--deadline")) flags.deadline = 45;
  if (flags.generation) {
    flags.steps = 0;
    flags.weights_only = !flags.resume.empty();
    refuse_flags_of_training(app);
  }
  if (raw.precision) std::tie(flags.precision, flags.fp8) = *raw.precision;
  if (flags.names("--model")) flags.model = {raw.model};
  if (flags.names("--teacher")) flags.teacher = {raw.teacher};
  if (raw.mesh == "auto" && program == Program::train) {
    flags.plan = raw.automatic;
  } else if (flags.names("--mesh")) {
    parse_mesh(raw.mesh, flags);
  }
  const auto& meshes = app.get_option("--mesh")->results();
  for (const char* flag : {"--ranks", "--hardware", "--memory"}) {
    if (program == Program::train && flags.names(flag) && std::ranges::count(meshes, "auto") == 0)
      throw std::runtime_error(concat(flag, " requires --mesh auto (see --help)"));
  }
  if (flags.layout.recompute.region == zp::Region::none) flags.layout.recompute.region.reset();
  parse_offload(raw.offload, flags);
  parse_axis_order(raw.axis_order, flags.mesh);
  for (const std::string& text : raw.tensors) flags.tensors.push_back(parse_tensor(text));
  return flags;
}

}  // namespace train
