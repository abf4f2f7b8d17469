#include "flag_groups.hpp"

#include <limits>

#include "zeropar/core/version.hpp"

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

void declare_model_and_data(const FlagSet& set, RawFlags& raw) {
  Flags& flags = set.flags;
  set.group("Model and data");
  set.app
      .add_option("--model", raw.model,
                  "A Hugging Face folder (random weights if it has only config.json), or a preset: "
                  "llama-tiny (the default), llama-small, llama-1b, llama-70b, qwen3-8b, "
                  "qwen3-30b-a3b, gpt-tiny, pangu-tiny")
      ->type_name("PATH|PRESET")
      ->check(not_empty);
  set.app.add_flag("--from-scratch", flags.from_scratch,
                   "Start from random weights, although the folder is a pretrained model's");
  set.app
      .add_option("--data", flags.data,
                  "Text (one token per byte), or token files of nanoGPT, llm.c or Megatron. "
                  "Default: a sample text")
      ->type_name("FILE")
      ->take_all();
  set.count("--seq", flags.seq, 1, 1 << 24, "Tokens per sample")->capture_default_str();
  set.one_of(
      "--packing", flags.packing, {{"documents", Packing::documents}, {"stream", Packing::stream}},
      "Fill each sample with whole examples, or cut one stream of tokens into samples. Default: "
      "documents for data with a loss mask and an index");
  set.one_of("--long-examples", flags.long_examples,
             {{"refuse", zp::LongExample::refuse},
              {"truncate", zp::LongExample::truncate},
              {"skip", zp::LongExample::skip}},
             "What to do with an example of more than --seq tokens. Default: refuse");
  set.count("--steps", flags.steps, 0, Index{1} << 31,
            "Stop at this optimizer step; 0 only loads the model. Default: 100, unless --epochs is "
            "given");
  set.count("--epochs", flags.epochs, 1, 1 << 20, "Stop after this many passes over the data");
  set.count("--seed", flags.seed, 0, std::numeric_limits<std::uint64_t>::max(),
            "The seed of the initial weights, dropout and the order of samples")
      ->capture_default_str();
  set.app.add_flag("--no-shuffle", flags.no_shuffle, "Take samples in the files' order");
  set.one_of(
      "--last-batch", flags.last_batch,
      {{"keep", zp::LastBatch::keep}, {"drop", zp::LastBatch::drop}, {"fill", zp::LastBatch::fill}},
      "What to do if an epoch's last batch is short. Default: keep with --epochs, else fill from "
      "the next epoch");
  set.count("--eod", flags.eod, 0, std::numeric_limits<zp::Token>::max(),
            "Positions and attention start anew after this token");

  set.app
      .add_option("--tensor", raw.tensors, "Load one parameter from a NumPy file. May be repeated")
      ->type_name("NAME=FILE")
      ->take_all();
}

void declare_finetuning(const FlagSet& set, RawFlags& raw) {
  Flags& flags = set.flags;
  set.group("Experts, adapters, teachers and preferences");
  set.keyed(
      "--experts",
      [&flags](const std::string& text) {
        if (flags.experts.empty() || flags.experts.back() != text) flags.experts.push_back(text);
      },
      "Replace a GPT's MLPs with experts. The keys are count, gate, top_k, capacity, "
      "eval_capacity, noise, balance. A model with experts of its own takes only balance");
  auto* lora = set.keyed(
      "--lora",
      [&flags](const std::string& text) {
        flags.layout.lora = parse_lora(text, flags.layout.lora.value_or(zp::LoraOptions{}));
      },
      "Train only LoRA adapters. The keys are r, alpha, dropout, targets, trainable, bias, rslora, "
      "plus, pissa, quick, mixer, mora, lora_bias, tying");
  set.folder("--adapter", flags.adapter, "Go on training the adapters of a PEFT folder")
      ->excludes(lora);
  set.app.add_option("--teacher", raw.teacher, "Distil this frozen model into --model")
      ->type_name("PATH|PRESET")
      ->check(not_empty);
  set.keyed(
      "--distill",
      [&flags](const std::string& text) { flags.distill = parse_distill(text, flags.distill); },
      "The losses of distillation. The keys are labels, kl, hidden, attention, temperature, "
      "layers. Default: labels=1,kl=1");
  set.keyed(
      "--dpo",
      [&flags](const std::string& text) {
        flags.dpo = parse_dpo(text, flags.dpo.value_or(zp::DpoOptions{}));
      },
      "Learn from chosen and rejected answers, as in beta=0.1");
}

void declare_validation(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("Validation");
  set.app
      .add_option("--eval-data", flags.eval_data, "Validate on these files at the end of the run")
      ->type_name("FILE")
      ->take_all();
  set.amount("--eval-split", flags.eval_split, "Hold this share of --data out for validation");
  set.count("--eval-every", flags.eval_every, 0, Index{1} << 31,
            "Also validate after every N steps");
  set.count("--eval-every-epochs", flags.eval_every_epochs, 0, 1 << 20,
            "Also validate after every N epochs");
  set.count("--eval-batches", flags.eval_batches, 1, Index{1} << 31,
            "Validate on the first N batches only");
}

void declare_deepspeed_config(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("DeepSpeed config");
  set.app.add_option("--config", flags.config, "A DeepSpeed JSON file. Flags override it")
      ->type_name("FILE")
      ->check(not_empty);
  set.app
      .add_option("-o", flags.overrides,
                  "Set a config key, overriding the file and the flags. May be repeated")
      ->type_name("KEY.PATH=VALUE")
      ->take_all();
  set.app.add_flag("--print-config", flags.print_config, "Print the resolved settings, and stop");
}

void declare_optimization(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("Optimization");
  set.count_key("--micro-batch", "train_micro_batch_size_per_gpu", 1, 1 << 16,
                "Samples per rank and micro-batch. Default: 1");
  set.count_key("--accum", "gradient_accumulation_steps", 1, 1 << 16,
                "Micro-batches per step. Default: 1");
  set.choice_key("--optimizer", "optimizer.type", {"adamw", "lamb", "sgd", "muon"},
                 "The update rule. Default: adamw, with betas 0.9 and 0.999 and epsilon 1e-8");
  set.amount_key(
      "--lr", "optimizer.params.lr",
      "The peak learning rate. Default: 1e-3 from random weights. From trained weights it "
      "is 2e-5, or 2e-4 with LoRA. DPO takes a twentieth of those");
  set.amount_key("--momentum", "optimizer.params.momentum",
                 "The momentum. Default: 0 for sgd, and 0.95 for muon");
  set.choice_key("--state-dtype", "data_types.state_dtype", {"fp32", "bf16"},
                 "The dtype of the optimizer's moments. Default: fp32");
  set.amount_key("--weight-decay", "optimizer.params.weight_decay",
                 "The weight decay, which leaves out biases and norms. Default: 0");
  set.app.add_flag("--weight-decay-all", flags.decay_all,
                   "Apply weight decay to biases and norms too");
  set.amount_key("--clip", "gradient_clipping",
                 "The limit on the gradient norm; 0 is off. Default: 1");
  set.count_key("--warmup", "scheduler.params.warmup_num_steps", 0, Index{1} << 31,
                "The number of steps in which the learning rate rises from 0");
  set.choice_key("--decay", "scheduler.params.decay", {"linear", "cosine", "wsd"},
                 "How the rate falls after the warm-up; wsd stays at the peak until --decay-steps");
  set.count_key(
      "--decay-steps", "scheduler.params.decay_steps", 0, Index{1} << 31,
      "The number of final steps, at least 2, in which wsd lowers the rate. Default: a tenth "
      "of the steps after the warm-up");
  set.amount_key("--end-lr", "scheduler.params.end_lr",
                 "The learning rate at which --decay ends. Default: 0");
  set.count("--max-skipped", flags.max_skipped, 1, Index{1} << 31,
            "Fail after N steps in a row whose gradients are not finite")
      ->capture_default_str();
  set.amount("--label-smoothing", flags.label_smoothing,
             "The label smoothing of the cross-entropy. Default: 0");
  set.amount("--z-loss", flags.z_loss, "The weight of the logits' squared log-sum-exp. Default: 0");
  set.amount("--dropout", flags.dropout,
             "The dropout rate on the output of each attention and MLP. Default: the model's");
  set.amount("--attention-dropout", flags.attention_dropout,
             "The dropout rate on attention weights. Default: the model's");
}

void declare_layout(const FlagSet& set, RawFlags& raw) {
  Flags& flags = set.flags;
  set.group("Layout");
  set.count_key("--zero", "zero_optimization.stage", 0, 3, "The ZeRO stage, 0 to 3. Default: 0");
  set.one_of("--precision", raw.precision,
             {{"fp32", {zp::DType::fp32, false}},
              {"bf16", {zp::DType::bf16, false}},
              {"fp16", {zp::DType::fp16, false}},
              {"fp8", {zp::DType::bf16, true}}},
             "fp8 is bf16 with 8-bit products in the blocks. Default: bf16 if the hardware has it");
  set.one_of(
      "--amp", flags.autocast, {{"O1", true}, {"O2", false}},
      "O1 keeps fp32 weights and multiplies in 16 bits. O2, the default, keeps 16-bit weights");
  set.app.add_option("--offload", raw.offload, "The state to keep in the host's memory, or none")
      ->type_name("optimizer,gradient,param")
      ->delimiter(',')
      ->take_all()
      ->check(CLI::IsMember(std::vector<std::string>{"optimizer", "param", "gradient", "none"})
                  .description(""));
  set.folder("--offload-path", flags.offload_path,
             "Keep what is offloaded in this folder, on the CPU too");
  set.app
      .add_option("--mesh", raw.mesh,
                  "The ranks along each axis, or auto to let the planner choose. ep spreads the "
                  "experts over that many of the dp ranks. A missing axis is 1, but dp takes a "
                  "launcher's remaining processes")
      ->type_name("dp=N,tp=N,pp=N,cp=N,ep=N|auto");
  set.app
      .add_option("--axis-order", raw.axis_order,
                  "Neighbouring ranks differ in the last axis. Default: pp,dp,cp,tp")
      ->type_name("AXIS,...")
      ->delimiter(',')
      ->take_all();
  set.count_key(
      "--shard-size", "zero_optimization.mics_shard_size", 1, zp::Mesh::max_ranks,
      "Shard the state within groups of N data-parallel ranks, and replicate it across the groups");
  set.count_key(
      "--secondary-size", "zero_optimization.zero_hpz_partition_size", 1, zp::Mesh::max_ranks,
      "Under ZeRO-3, also shard a copy of the weights within groups of N data-parallel ranks");
  set.app.add_flag("--sequence-parallel", flags.sequence_parallel,
                   "Split norms, dropout and residuals on the sequence, over tp");
  set.one_of("--context", flags.layout.context,
             {{"ring", zp::ContextMode::ring},
              {"p2p", zp::ContextMode::ring},
              {"all2all", zp::ContextMode::all_to_all}},
             "How attention works over cp. Default: ring, also called p2p");
  set.one_of("--schedule", flags.layout.pipeline.schedule,
             {{"gpipe", zp::ScheduleKind::gpipe},
              {"1f1b", zp::ScheduleKind::one_f_one_b},
              {"interleaved", zp::ScheduleKind::interleaved},
              {"zero-bubble", zp::ScheduleKind::zero_bubble}},
             "The pipeline's schedule. Default: 1f1b");
  set.count("--chunks", flags.layout.pipeline.chunks_per_stage, 1, 1 << 12,
            "The chunks of layers in each stage of an interleaved pipeline. Default: 2");
  set.layers("--split-after", flags.split_after,
             "Cut the pipeline after these layers, counted from 0. Default: an even split");
  set.one_of("--recompute", flags.layout.recompute.region,
             {{"none", zp::Region::none},
              {"full", zp::Region::full},
              {"full_attn", zp::Region::full_attn},
              {"core_attn", zp::Region::core_attn}},
             "The part of each layer that the backward pass computes again, to save memory");
  set.layers("--recompute-exempt", flags.exempt, "Do not recompute these layers, counted from 0");
  set.choice("--backend", flags.machine.backend, {"cpu", "cuda"},
             "Where to compute. Default: cuda if there is a GPU");
  set.count("--threads", flags.threads, 1, 1024,
            "The threads of each rank. Default: the cores, shared evenly");

  set.count("--deadline", flags.deadline, 1, 1 << 24, "Seconds that a rank waits for its peers")
      ->capture_default_str();
  set.app.add_flag("--check", flags.check,
                   "Test this machine and the ranks of --mesh, print a table, and stop");
}

/// The flags of the layout that `plan` lacks, or has in another meaning.
void declare_launching(const FlagSet& set, RawFlags& raw) {
  Flags& flags = set.flags;
  set.count(
      "--ranks", raw.automatic.ranks, 1, zp::Mesh::max_ranks,
      "The number of ranks for --mesh auto. Default: the launcher's processes, or else the GPUs");
  set.app
      .add_option("--hardware", raw.automatic.hardware,
                  "The machine for which --mesh auto estimates times. Default: the preset nearest "
                  "to the device")
      ->type_name("a100|h100|FILE");
  set.app
      .add_option(
          "--memory", raw.automatic.memory,
          "The memory that --mesh auto may use on each rank. Default: the device's, less a margin")
      ->type_name("GIB")
      ->check(not_negative());
  set.one_of(
      "--launcher", flags.ignores_launcher, {{"auto", false}, {"none", true}},
      "none ignores the variables of mpirun, srun and torchrun, and runs the ranks as threads");
  // DeepSpeed's launcher adds it. LOCAL_RANK says the same.
  set.app.add_option("--local_rank,--local-rank")->group("");
}

void declare_cuda(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("CUDA");
  set.app.add_flag("--share-device", flags.machine.share_device, "Put all ranks on the first GPU");
  set.app.add_flag("--capture", flags.machine.capture, "Replay the step as a CUDA graph");
  set.one_of("--attention", flags.machine.attention,
             {{"auto", zp::AttentionKernels::automatic},
              {"cudnn", zp::AttentionKernels::cudnn},
              {"builtin", zp::AttentionKernels::builtin}},
             "Whose attention kernels run. Default: auto, which prefers cuDNN's");
  set.app
      .add_option("--rendezvous", flags.rendezvous,
                  "Where CUDA processes on several hosts meet if not through MPI: a path on shared "
                  "storage. Default: in the --save folder")
      ->type_name("FILE");
}

void declare_checkpoints(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("Checkpoints");
  set.folder("--save", flags.outputs.save,
             "Save a checkpoint in this folder at the end, and when the run is stopped");
  set.count("--save-every", flags.saves.steps, 0, Index{1} << 31,
            "Also save after every N steps, in the background");
  set.count("--save-every-epochs", flags.saves.epochs, 0, 1 << 20,
            "Also save after every N epochs");
  set.duration(
      "--save-interval", flags.saves.interval,
      "Also save this often, as in 90s, 30m or 4h; 0 is never. Default: every 30m, keeping "
      "only the latest of these saves");
  set.duration("--stop-after", flags.stop_after,
               "Save and stop once the program has run this long");
  set.app.add_flag(
      "--save-foreground", flags.saves.foreground,
      "Pause training during each save, which then needs no copy of the state in host memory");
  set.folder("--copy-to", flags.outputs.copy_to,
             "Copy each checkpoint to this folder, with retries; a failure only warns");
  set.count("--keep", flags.outputs.keep, 0, 1 << 20,
            "Keep only this run's newest N checkpoints. Default: 0, which keeps all");
  auto* resume =
      set.folder("--resume", flags.resume,
                 "Continue the run of this checkpoint, or of the newest one in this folder. "
                 "Other flags change only what they name");
  set.app
      .add_flag("--auto-resume", flags.auto_resume,
                "If --save has a checkpoint, go on from it, in place of any --resume")
      ->needs("--save");
  set.app
      .add_flag("--weights-only", flags.weights_only,
                "Take only the weights from --resume, and start a new run")
      ->needs(resume);
  auto* reset = set.app
                    .add_flag("--reset-data", flags.reset_data,
                              "Resume, but read the data from its first sample")
                    ->needs(resume);
  set.count("--start-sample", flags.start_sample, 0, zp::SampleOrder::endless,
            "Resume, but read the data from sample N")
      ->needs(resume)
      ->excludes(reset);
}

void declare_output(const FlagSet& set) {
  Flags& flags = set.flags;
  set.group("Output");
  set.folder("--export", flags.outputs.export_to,
             "Write a Hugging Face folder at the end, or with LoRA a PEFT folder");
  set.app.add_flag("--export-merged", flags.outputs.export_merged,
                   "With LoRA, export the whole model with the adapters merged into it");
  set.one_of("--export-dtype", flags.outputs.export_dtype,
             {{"fp32", zp::DType::fp32}, {"bf16", zp::DType::bf16}, {"fp16", zp::DType::fp16}},
             "The dtype of the export. Default: that of the run's weights");
  set.app.add_flag("--overwrite", flags.overwrite,
                   "Let --export replace a model that is not this run's");
  set.keyed(
      "--generate",
      [&flags](const std::string& text) {
        flags.generation =
            parse_generation(text, flags.generation.value_or(zp::GenerationOptions{}));
      },
      "Do not train, but continue each line of token ids on standard input. The keys are "
      "max_new_tokens, min_new_tokens, end, temperature, top_k, top_p, repetition_penalty");
  set.app.add_option("--metrics", flags.outputs.metrics, "Write one line of JSON per step")
      ->type_name("FILE");
  set.folder("--tensorboard", flags.outputs.tensorboard, "Write event files for TensorBoard");
  set.app
      .add_option("--trace", flags.trace, "Write a Chrome trace of the first steps, for Perfetto")
      ->type_name("FILE")
      ->check(not_empty);
  set.app
      .set_version_flag("--version", concat("zeropar ", ZEROPAR_VERSION_MAJOR, '.',
                                            ZEROPAR_VERSION_MINOR, '.', ZEROPAR_VERSION_PATCH))
      ->group(set.app.get_help_ptr()->get_group());
}

}  // namespace

void declare_flags(const FlagSet& set, RawFlags& raw, Program program) {
  declare_model_and_data(set, raw);
  declare_finetuning(set, raw);
  declare_validation(set);
  declare_deepspeed_config(set);
  declare_optimization(set);
  declare_layout(set, raw);
  if (program == Program::train) declare_launching(set, raw);
  declare_cuda(set);
  declare_checkpoints(set);
  declare_output(set);
}

}  // namespace train
