#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <limits>
#include <map>
#include <set>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "keyed_flags.hpp"
#include "mesh_flags.hpp"
#include "plan_flags.hpp"
#include "validators.hpp"
#include "zeropar/core/version.hpp"
#include "zeropar/io/deepspeed/spelling.hpp"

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

std::chrono::milliseconds parse_duration(const char* flag, const std::string& text) {
  if (text == "0") return {};
  const std::map<std::string, double> units{{"s", 1e3}, {"m", 60e3}, {"h", 3600e3}};
  double number = -1.0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const auto unit = units.find(end);
  const bool in_range = number >= 0.0 && number <= 1e6;  // A NaN is not.
  if (unit == units.end() || !in_range)
    throw std::runtime_error(concat(flag, " ", text, ": write a duration as in 90s, 30m or 1.5h"));
  return std::chrono::milliseconds(static_cast<Index>(std::ceil(number * unit->second)));
}

void parse_offload(const std::vector<std::string>& parts, Flags& flags) {
  if (parts.empty()) return;
  for (const char* part : offloadable) {
    flags.keys.push_back({"--offload", concat("zero_optimization.offload_", part, ".device"),
                          std::ranges::count(parts, part) > 0 ? "cpu" : "none"});
  }
}

template <class T>
struct Unwrapped : std::type_identity<T> {};
template <class T>
struct Unwrapped<std::optional<T>> : std::type_identity<T> {};

/// `T` without `std::optional`.
template <class T>
using Plain = typename Unwrapped<T>::type;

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
    const std::size_t distance = zp::detail::ds::edit_distance(flag, option->get_name());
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
  Outputs& outputs = flags.outputs;
  std::string mesh, model, teacher;
  std::vector<std::string> axis_order, offload;
  std::vector<std::string> tensors;
  zp::EngineOptions& layout = flags.layout;
  CLI::App app(
      "Trains a Llama, Qwen, Gemma, Phi, Mixtral, GPT or the like with ZeRO and any mix of the "
      "parallel axes.",
      std::filesystem::path(argv[0]).filename());
  app.get_formatter()->column_width(34);
  app.option_defaults()->take_last();
  const auto count = [&]<class T>(const char* name, T& value, Plain<T> lowest, Plain<T> highest,
                                  const char* help) {
    return app.add_option(name, value, help)
        ->type_name("N")
        ->transform(whole_number(lowest, highest));
  };
  const auto layers = [&](const char* name, std::vector<int>& value, const char* help) {
    app.add_option(name, value, help)
        ->type_name("N,...")
        ->delimiter(',')
        ->take_all()
        ->transform(whole_number(0, 1 << 20));
  };
  const auto one_of = [&]<class T>(const char* name, T& value,
                                   const std::map<std::string, Plain<T>>& meanings,
                                   const char* help) {
    std::vector<std::string> names;
    names.reserve(meanings.size());
    for (const auto& meaning : meanings) names.push_back(meaning.first);
    app.add_option_function<std::string>(
           name, [&value, meanings](const std::string& text) { value = meanings.at(text); }, help)
        ->type_name(CLI::detail::join(names, "|"))
        ->check(CLI::IsMember(names).description(""));
  };
  const auto amount = [&](const char* name, auto& value, const char* help) {
    app.add_option(name, value, help)->type_name("X")->check(not_negative());
  };
  const auto choice = [&](const char* name, std::string& value,
                          const std::vector<std::string>& names, const char* help) {
    const std::string listed = CLI::detail::join(names, "|");
    app.add_option(name, value, help)
        ->type_name(listed)
        ->check(CLI::IsMember(names).description(""));
  };
  const auto key = [&](const char* name, const char* path, const char* help) {
    const auto note = [&flags, name, path](const std::string& text) {
      flags.keys.push_back({name, path, text});
    };
    return app.add_option_function<std::string>(name, note, help);
  };
  const auto count_key = [&](const char* name, const char* path, Index lowest, Index highest,
                             const char* help) {
    key(name, path, help)->type_name("N")->transform(whole_number(lowest, highest));
  };
  const auto amount_key = [&](const char* name, const char* path, const char* help) {
    key(name, path, help)->type_name("X")->check(not_negative());
  };
  const auto choice_key = [&](const char* name, const char* path,
                              const std::vector<std::string>& names, const char* help) {
    key(name, path, help)
        ->type_name(CLI::detail::join(names, "|"))
        ->check(CLI::IsMember(names).description(""));
  };
  const auto not_empty = [](const std::string& text) {
    return std::string(text.empty() ? "it is empty" : "");
  };

  app.option_defaults()->group("Model and data");
  app.add_option("--model", model,
                 "A Hugging Face folder (random weights if it has only config.json), or a preset: "
                 "llama-tiny (the default), llama-small, llama-1b, llama-70b, qwen3-8b, "
                 "qwen3-30b-a3b, gpt-tiny, pangu-tiny")
      ->type_name("PATH|PRESET")
      ->check(not_empty);
  app.add_flag("--from-scratch", flags.from_scratch,
               "Start from random weights, although the folder is a pretrained model's");
  app.add_option("--data", flags.data,
                 "Text (one token per byte), or token files of nanoGPT, llm.c or Megatron. "
                 "Default: a sample text")
      ->type_name("FILE")
      ->take_all();
  count("--seq", flags.seq, 1, 1 << 24, "Tokens per sample")->capture_default_str();
  one_of("--packing", flags.packing,
         {{"documents", Packing::documents}, {"stream", Packing::stream}},
         "Fill each sample with whole examples, or cut one stream of tokens into samples. Default: "
         "documents for data with a loss mask and an index");
  one_of("--long-examples", flags.long_examples,
         {{"refuse", zp::LongExample::refuse},
          {"truncate", zp::LongExample::truncate},
          {"skip", zp::LongExample::skip}},
         "What to do with an example of more than --seq tokens. Default: refuse");
  count("--steps", flags.steps, 0, Index{1} << 31,
        "Stop at this optimizer step; 0 only loads the model. Default: 100, unless --epochs is "
        "given");
  count("--epochs", flags.epochs, 1, 1 << 20, "Stop after this many passes over the data");
  count("--seed", flags.seed, 0, std::numeric_limits<std::uint64_t>::max(),
        "The seed of the initial weights, dropout and the order of samples")
      ->capture_default_str();
  app.add_flag("--no-shuffle", flags.no_shuffle, "Take samples in the files' order");
  one_of(
      "--last-batch", flags.last_batch,
      {{"keep", zp::LastBatch::keep}, {"drop", zp::LastBatch::drop}, {"fill", zp::LastBatch::fill}},
      "What to do if an epoch's last batch is short. Default: keep with --epochs, else fill from "
      "the next epoch");
  count("--eod", flags.eod, 0, std::numeric_limits<zp::Token>::max(),
        "Positions and attention start anew after this token");

  app.add_option("--tensor", tensors, "Load one parameter from a NumPy file. May be repeated")
      ->type_name("NAME=FILE")
      ->take_all();

  app.option_defaults()->group("Experts, adapters, teachers and preferences");
  const auto keyed = [&](const char* name, const auto& apply, const char* help) {
    const auto take = [&flags, name, apply](const std::string& text) {
      for (const std::string& given : keys_in(name, text))
        flags.named.insert(concat(name, " ", given));
      apply(text);
    };
    return app.add_option_function<std::string>(name, take, help)->type_name("KEY=VALUE,...");
  };
  keyed(
      "--experts",
      [&](const std::string& text) {
        if (flags.experts.empty() || flags.experts.back() != text) flags.experts.push_back(text);
      },
      "Replace a GPT's MLPs with experts. The keys are count, gate, top_k, capacity, "
      "eval_capacity, noise, balance. A model with experts of its own takes only balance");
  auto* lora = keyed(
      "--lora",
      [&](const std::string& text) {
        layout.lora = parse_lora(text, layout.lora.value_or(zp::LoraOptions{}));
      },
      "Train only LoRA adapters. The keys are r, alpha, dropout, targets, trainable, bias, rslora, "
      "plus, pissa, quick, mixer, mora, lora_bias, tying");
  app.add_option("--adapter", flags.adapter, "Go on training the adapters of a PEFT folder")
      ->type_name("DIR")
      ->check(not_empty)
      ->excludes(lora);
  app.add_option("--teacher", teacher, "Distil this frozen model into --model")
      ->type_name("PATH|PRESET")
      ->check(not_empty);
  keyed(
      "--distill",
      [&](const std::string& text) { flags.distill = parse_distill(text, flags.distill); },
      "The losses of distillation. The keys are labels, kl, hidden, attention, temperature, "
      "layers. Default: labels=1,kl=1");
  keyed(
      "--dpo",
      [&](const std::string& text) {
        flags.dpo = parse_dpo(text, flags.dpo.value_or(zp::DpoOptions{}));
      },
      "Learn from chosen and rejected answers, as in beta=0.1");

  app.option_defaults()->group("Validation");
  app.add_option("--eval-data", flags.eval_data, "Validate on these files at the end of the run")
      ->type_name("FILE")
      ->take_all();
  amount("--eval-split", flags.eval_split, "Hold this share of --data out for validation");
  count("--eval-every", flags.eval_every, 0, Index{1} << 31, "Also validate after every N steps");
  count("--eval-every-epochs", flags.eval_every_epochs, 0, 1 << 20,
        "Also validate after every N epochs");
  count("--eval-batches", flags.eval_batches, 1, Index{1} << 31,
        "Validate on the first N batches only");

  app.option_defaults()->group("DeepSpeed config");
  app.add_option("--config", flags.config, "A DeepSpeed JSON file. Flags override it")
      ->type_name("FILE")
      ->check(not_empty);
  app.add_option("-o", flags.overrides,
                 "Set a config key, overriding the file and the flags. May be repeated")
      ->type_name("KEY.PATH=VALUE")
      ->take_all();
  app.add_flag("--print-config", flags.print_config, "Print the resolved settings, and stop");

  app.option_defaults()->group("Optimization");
  count_key("--micro-batch", "train_micro_batch_size_per_gpu", 1, 1 << 16,
            "Samples per rank and micro-batch. Default: 1");
  count_key("--accum", "gradient_accumulation_steps", 1, 1 << 16,
            "Micro-batches per step. Default: 1");
  choice_key("--optimizer", "optimizer.type", {"adamw", "lamb", "sgd", "muon"},
             "The update rule. Default: adamw, with betas 0.9 and 0.999 and epsilon 1e-8");
  amount_key("--lr", "optimizer.params.lr",
             "The peak learning rate. Default: 1e-3 from random weights. From trained weights it "
             "is 2e-5, or 2e-4 with LoRA. DPO takes a twentieth of those");
  amount_key("--momentum", "optimizer.params.momentum",
             "The momentum. Default: 0 for sgd, and 0.95 for muon");
  choice_key("--state-dtype", "data_types.state_dtype", {"fp32", "bf16"},
             "The dtype of the optimizer's moments. Default: fp32");
  amount_key("--weight-decay", "optimizer.params.weight_decay",
             "The weight decay, which leaves out biases and norms. Default: 0");
  app.add_flag("--weight-decay-all", flags.decay_all, "Apply weight decay to biases and norms too");
  amount_key("--clip", "gradient_clipping", "The limit on the gradient norm; 0 is off. Default: 1");
  count_key("--warmup", "scheduler.params.warmup_num_steps", 0, Index{1} << 31,
            "The number of steps in which the learning rate rises from 0");
  choice_key("--decay", "scheduler.params.decay", {"linear", "cosine", "wsd"},
             "How the rate falls after the warm-up; wsd stays at the peak until --decay-steps");
  count_key("--decay-steps", "scheduler.params.decay_steps", 0, Index{1} << 31,
            "The number of final steps, at least 2, in which wsd lowers the rate. Default: a tenth "
            "of the steps after the warm-up");
  amount_key("--end-lr", "scheduler.params.end_lr",
             "The learning rate at which --decay ends. Default: 0");
  count("--max-skipped", flags.max_skipped, 1, Index{1} << 31,
        "Fail after N steps in a row whose gradients are not finite")
      ->capture_default_str();
  amount("--label-smoothing", flags.label_smoothing,
         "The label smoothing of the cross-entropy. Default: 0");
  amount("--z-loss", flags.z_loss, "The weight of the logits' squared log-sum-exp. Default: 0");
  amount("--dropout", flags.dropout,
         "The dropout rate on the output of each attention and MLP. Default: the model's");
  amount("--attention-dropout", flags.attention_dropout,
         "The dropout rate on attention weights. Default: the model's");

  app.option_defaults()->group("Layout");
  count_key("--zero", "zero_optimization.stage", 0, 3, "The ZeRO stage, 0 to 3. Default: 0");
  std::optional<std::pair<zp::DType, bool>> precision;
  one_of("--precision", precision,
         {{"fp32", {zp::DType::fp32, false}},
          {"bf16", {zp::DType::bf16, false}},
          {"fp16", {zp::DType::fp16, false}},
          {"fp8", {zp::DType::bf16, true}}},
         "fp8 is bf16 with 8-bit products in the blocks. Default: bf16 if the hardware has it");
  one_of("--amp", flags.autocast, {{"O1", true}, {"O2", false}},
         "O1 keeps fp32 weights and multiplies in 16 bits. O2, the default, keeps 16-bit weights");
  app.add_option("--offload", offload, "The state to keep in the host's memory, or none")
      ->type_name("optimizer,gradient,param")
      ->delimiter(',')
      ->take_all()
      ->check(CLI::IsMember(std::vector<std::string>{"optimizer", "param", "gradient", "none"})
                  .description(""));
  app.add_option("--offload-path", flags.offload_path,
                 "Keep what is offloaded in this folder, on the CPU too")
      ->type_name("DIR")
      ->check(not_empty);
  app.add_option("--mesh", mesh,
                 "The ranks along each axis, or auto to let the planner choose. ep spreads the "
                 "experts over that many of the dp ranks. A missing axis is 1, but dp takes a "
                 "launcher's remaining processes")
      ->type_name("dp=N,tp=N,pp=N,cp=N,ep=N|auto");
  app.add_option("--axis-order", axis_order,
                 "Neighbouring ranks differ in the last axis. Default: pp,dp,cp,tp")
      ->type_name("AXIS,...")
      ->delimiter(',')
      ->take_all();
  count_key(
      "--shard-size", "zero_optimization.mics_shard_size", 1, zp::Mesh::max_ranks,
      "Shard the state within groups of N data-parallel ranks, and replicate it across the groups");
  count_key(
      "--secondary-size", "zero_optimization.zero_hpz_partition_size", 1, zp::Mesh::max_ranks,
      "Under ZeRO-3, also shard a copy of the weights within groups of N data-parallel ranks");
  app.add_flag("--sequence-parallel", flags.sequence_parallel,
               "Split norms, dropout and residuals on the sequence, over tp");
  one_of("--context", layout.context,
         {{"ring", zp::ContextMode::ring},
          {"p2p", zp::ContextMode::ring},
          {"all2all", zp::ContextMode::all_to_all}},
         "How attention works over cp. Default: ring, also called p2p");
  one_of("--schedule", layout.pipeline.schedule,
         {{"gpipe", zp::ScheduleKind::gpipe},
          {"1f1b", zp::ScheduleKind::one_f_one_b},
          {"interleaved", zp::ScheduleKind::interleaved},
          {"zero-bubble", zp::ScheduleKind::zero_bubble}},
         "The pipeline's schedule. Default: 1f1b");
  count("--chunks", layout.pipeline.chunks_per_stage, 1, 1 << 12,
        "The chunks of layers in each stage of an interleaved pipeline. Default: 2");
  layers("--split-after", flags.split_after,
         "Cut the pipeline after these layers, counted from 0. Default: an even split");
  one_of("--recompute", layout.recompute.region,
         {{"none", zp::Region::none},
          {"full", zp::Region::full},
          {"full_attn", zp::Region::full_attn},
          {"core_attn", zp::Region::core_attn}},
         "The part of each layer that the backward pass computes again, to save memory");
  layers("--recompute-exempt", flags.exempt, "Do not recompute these layers, counted from 0");
  choice("--backend", flags.machine.backend, {"cpu", "cuda"},
         "Where to compute. Default: cuda if there is a GPU");
  count("--threads", flags.threads, 1, 1024,
        "The threads of each rank. Default: the cores, shared evenly");

  count("--deadline", flags.deadline, 1, 1 << 24, "Seconds that a rank waits for its peers")
      ->capture_default_str();
  app.add_flag("--check", flags.check,
               "Test this machine and the ranks of --mesh, print a table, and stop");

  PlanFlags automatic;
  if (program == Program::train) {
    count(
        "--ranks", automatic.ranks, 1, zp::Mesh::max_ranks,
        "The number of ranks for --mesh auto. Default: the launcher's processes, or else the GPUs");
    app.add_option("--hardware", automatic.hardware,
                   "The machine for which --mesh auto estimates times. Default: the preset nearest "
                   "to the device")
        ->type_name("a100|h100|FILE");
    app.add_option(
           "--memory", automatic.memory,
           "The memory that --mesh auto may use on each rank. Default: the device's, less a margin")
        ->type_name("GIB")
        ->check(not_negative());
    one_of(
        "--launcher", flags.ignores_launcher, {{"auto", false}, {"none", true}},
        "none ignores the variables of mpirun, srun and torchrun, and runs the ranks as threads");
    // DeepSpeed's launcher adds it. LOCAL_RANK says the same.
    app.add_option("--local_rank,--local-rank")->group("");
  }

  app.option_defaults()->group("CUDA");
  app.add_flag("--share-device", flags.machine.share_device, "Put all ranks on the first GPU");
  app.add_flag("--capture", flags.machine.capture, "Replay the step as a CUDA graph");
  one_of("--attention", flags.machine.attention,
         {{"auto", zp::AttentionKernels::automatic},
          {"cudnn", zp::AttentionKernels::cudnn},
          {"builtin", zp::AttentionKernels::builtin}},
         "Whose attention kernels run. Default: auto, which prefers cuDNN's");
  app.add_option("--rendezvous", flags.rendezvous,
                 "Where CUDA processes on several hosts meet if not through MPI: a path on shared "
                 "storage. Default: in the --save folder")
      ->type_name("FILE");

  app.option_defaults()->group("Checkpoints");
  const auto folder = [&](const char* name, std::string& value, const char* help) {
    return app.add_option(name, value, help)->type_name("DIR")->check(not_empty);
  };
  folder("--save", outputs.save,
         "Save a checkpoint in this folder at the end, and when the run is stopped");
  count("--save-every", flags.saves.steps, 0, Index{1} << 31,
        "Also save after every N steps, in the background");
  count("--save-every-epochs", flags.saves.epochs, 0, 1 << 20, "Also save after every N epochs");
  const auto duration = [&](const char* name, auto& value, const char* help) {
    const auto take = [name, &value](const std::string& text) {
      value = parse_duration(name, text);
    };
    app.add_option_function<std::string>(name, take, help)->type_name("DURATION");
  };
  duration("--save-interval", flags.saves.interval,
           "Also save this often, as in 90s, 30m or 4h; 0 is never. Default: every 30m, keeping "
           "only the latest of these saves");
  duration("--stop-after", flags.stop_after, "Save and stop once the program has run this long");
  app.add_flag(
      "--save-foreground", flags.saves.foreground,
      "Pause training during each save, which then needs no copy of the state in host memory");
  folder("--copy-to", outputs.copy_to,
         "Copy each checkpoint to this folder, with retries; a failure only warns");
  count("--keep", outputs.keep, 0, 1 << 20,
        "Keep only this run's newest N checkpoints. Default: 0, which keeps all");
  auto* resume = folder("--resume", flags.resume,
                        "Continue the run of this checkpoint, or of the newest one in this folder. "
                        "Other flags change only what they name");
  app.add_flag("--auto-resume", flags.auto_resume,
               "If --save has a checkpoint, go on from it, in place of any --resume")
      ->needs("--save");
  app.add_flag("--weights-only", flags.weights_only,
               "Take only the weights from --resume, and start a new run")
      ->needs(resume);
  auto* reset = app.add_flag("--reset-data", flags.reset_data,
                             "Resume, but read the data from its first sample")
                    ->needs(resume);
  count("--start-sample", flags.start_sample, 0, zp::SampleOrder::endless,
        "Resume, but read the data from sample N")
      ->needs(resume)
      ->excludes(reset);

  app.option_defaults()->group("Output");
  folder("--export", outputs.export_to,
         "Write a Hugging Face folder at the end, or with LoRA a PEFT folder");
  app.add_flag("--export-merged", outputs.export_merged,
               "With LoRA, export the whole model with the adapters merged into it");
  one_of("--export-dtype", outputs.export_dtype,
         {{"fp32", zp::DType::fp32}, {"bf16", zp::DType::bf16}, {"fp16", zp::DType::fp16}},
         "The dtype of the export. Default: that of the run's weights");
  app.add_flag("--overwrite", flags.overwrite,
               "Let --export replace a model that is not this run's");
  keyed(
      "--generate",
      [&](const std::string& text) {
        flags.generation =
            parse_generation(text, flags.generation.value_or(zp::GenerationOptions{}));
      },
      "Do not train, but continue each line of token ids on standard input. The keys are "
      "max_new_tokens, min_new_tokens, end, temperature, top_k, top_p, repetition_penalty");
  app.add_option("--metrics", outputs.metrics, "Write one line of JSON per step")
      ->type_name("FILE");
  folder("--tensorboard", outputs.tensorboard, "Write event files for TensorBoard");
  app.add_option("--trace", flags.trace, "Write a Chrome trace of the first steps, for Perfetto")
      ->type_name("FILE")
      ->check(not_empty);
  app.set_version_flag("--version", concat("zeropar ", ZEROPAR_VERSION_MAJOR, '.',
                                           ZEROPAR_VERSION_MINOR, '.', ZEROPAR_VERSION_PATCH))
      ->group(app.get_help_ptr()->get_group());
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
  if (precision) std::tie(flags.precision, flags.fp8) = *precision;
  if (flags.names("--model")) flags.model = {model};
  if (flags.names("--teacher")) flags.teacher = {teacher};
  if (mesh == "auto" && program == Program::train) {
    flags.plan = automatic;
  } else if (flags.names("--mesh")) {
    parse_mesh(mesh, flags);
  }
  const auto& meshes = app.get_option("--mesh")->results();
  for (const char* flag : {"--ranks", "--hardware", "--memory"}) {
    if (program == Program::train && flags.names(flag) && std::ranges::count(meshes, "auto") == 0)
      throw std::runtime_error(concat(flag, " requires --mesh auto (see --help)"));
  }
  if (layout.recompute.region == zp::Region::none) layout.recompute.region.reset();
  parse_offload(offload, flags);
  parse_axis_order(axis_order, flags.mesh);
  for (const std::string& text : tensors) flags.tensors.push_back(parse_tensor(text));
  return flags;
}

}  // namespace train
