#pragma once

#include <set>
#include <string>

#include "flags.hpp"
#include "validators.hpp"

namespace train {

/// Takes the flags that change no step out of `train`'s, and adds `plan`'s own.
inline void adapt_for_plan(CLI::App& app, PlanFlags& flags) {
  app.description(
      "Tells what a run of train would need, or searches its layouts. It does not train.");
  const std::set<std::string> idle{
      "Validation",     "CUDA",           "Checkpoints",   "Output",
      "--data",         "--epochs",       "--seed",        "--no-shuffle",
      "--last-batch",   "--tensor",       "--max-skipped", "--deadline",
      "--print-config", "--from-scratch", "--check",       "--long-examples"};
  for (CLI::Option* option : app.get_options()) {
    if (idle.contains(option->get_group()) || idle.contains(option->get_name()))
      app.remove_option(option);
  }

  app.option_defaults()->group("Planning");
  app.add_option(
         "--hardware", flags.hardware,
         "The machine whose time and memory to assume. Default: h100, or none with --backend cpu")
      ->type_name("a100|h100|FILE");
  app.add_option("--memory", flags.memory, "The memory of each rank. Default: the hardware's")
      ->type_name("GIB")
      ->check(not_negative());
  auto* ranks = app.add_option("--ranks", flags.ranks,
                               "Search the layouts of N ranks. --zero, --micro-batch, --recompute "
                               "and --schedule narrow the search")
                    ->type_name("N")
                    ->transform(whole_number(1, zeropar::Mesh::max_ranks));
  for (const char* searched : {"--mesh", "--accum", "--axis-order", "--sequence-parallel"})
    ranks->excludes(searched);
  app.add_option(
         "--global-batch", flags.global_batch,
         "The samples per step that the search keeps fixed. Default: --micro-batch times --ranks")
      ->type_name("N")
      ->transform(whole_number(Index{1}, Index{1} << 30))
      ->needs(ranks);
  app.add_option("--top", flags.top, "How many layouts to list. Default: 5")
      ->type_name("N")
      ->transform(whole_number(1, 100))
      ->needs(ranks);
  app.add_flag("--check", flags.check,
               "Run every rank, not one per stage, and match all their collectives");
  app.add_flag("--json", flags.json, "Print one JSON object");
  app.add_option("--report", flags.report, "Write an HTML page")->type_name("FILE");
  app.add_option("--calibrate", flags.calibrate,
                 "Measure this machine with the ranks of --mesh, write it for --hardware, and stop")
      ->type_name("FILE");
}

}  // namespace train
