// The fields of the options structs, in the order that designated initialisers depend on.

#include <zeropar/planner.hpp>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

static_assert(ZEROPAR_VERSION >= 10000 && ZEROPAR_VERSION_MAJOR == 1);

template <class... Ts>
void use(const Ts&... /*values*/) {}

// clang-format off
void of_ranks() {
  using enum zp::Axis;
  use(zp::Mesh{.dp = 2, .tp = 2, .pp = 2, .cp = 2, .ep = 2, .order = {tp, cp, pp, dp}},
      zp::LaunchOptions{.threads = 1, .deadline = std::chrono::seconds(9), .share_device = true, .rendezvous = "a"},
      zp::Allocator{.allocate = [](zp::Index) -> void* { return nullptr; }, .release = [](void*, zp::Index) {}});
}

void of_layers() {
  use(zp::LinearOptions{.bias = true, .init = zp::Init::uniform(1.0F), .tied_to = zp::Parameter()},
      zp::EmbeddingOptions{.init = zp::Init::normal(1.0F), .padding_id = 0},
      zp::AttentionOptions{.head_size = 8, .causal = false, .dropout = 0.1F, .scale = 1.0F},
      zp::RotaryOptions{.head_size = 8, .theta = 1e4, .scaling = {
          .kind = zp::RotaryScaling::Kind::llama3, .factor = 8, .low_frequency_factor = 1,
          .high_frequency_factor = 4, .original_context = 8192}},
      zp::HeadLossOptions{.chunk_rows = 8},
      zp::ExpertOptions{.count = 4, .gate = zp::Gate::naive, .top_k = 2, .capacity = 1.0F,
                        .evaluation_capacity = 2.0F, .noisy = false, .balance_weight = 0.1F},
      zp::Gate::switch_top1, zp::Gate::gshard, zp::WatchList{.states = {0}, .attentions = {0}});
}

void of_optimizers() {
  const zp::ParameterGroup group{.pattern = "*", .lr_multiplier = 2.0F, .weight_decay = 0.0F, .clip = 1.0F};
  const zp::DecayFilter filter = zp::is_matrix;
  use(zp::AnyOptimizer(zp::Adam{}),
      zp::AdamW{.lr = 1.0F, .beta1 = 0.9, .beta2 = 0.9, .epsilon = 1.0F, .weight_decay = 0.1F,
                .decay_filter = filter, .groups = {group}, .bias_correction = false},
      zp::Lamb{.lr = 1.0F, .beta1 = 0.9, .beta2 = 0.9, .epsilon = 1.0F, .weight_decay = 0.1F,
               .decay_filter = nullptr, .groups = {}, .bias_correction = zp::Lamb::BiasCorrection::rate,
               .min_ratio = 0.0F, .max_ratio = 9.0F},
      zp::Sgd{.lr = 1.0F, .momentum = 0.9F, .dampening = 0.0F, .nesterov = true, .weight_decay = 0.1F,
              .decay_filter = filter, .groups = {}},
      zp::LinearWarmup{.lr = 1, .steps = 9, .start_lr = 0, .then = zp::CosineDecay{.lr = 1, .steps = 9, .end_lr = 0}},
      zp::LrSchedule(zp::PolynomialDecay{.lr = 1, .steps = 9, .end_lr = 0, .power = 2}),
      zp::deepspeed::WarmupLR{.min_lr = 0, .max_lr = 1, .warmup = {.steps = 9, .logarithmic = false}},
      zp::deepspeed::WarmupDecayLR{.total_steps = 9, .min_lr = 0, .max_lr = 1, .warmup = {}},
      zp::deepspeed::WarmupCosineLR{.lr = 1, .total_steps = 9, .warmup_min_ratio = 0, .cos_min_ratio = 0, .warmup = {}},
      zp::fixed_loss_scale(8.0F));
}

void of_engines() {
  const zp::PipelineSchedule schedule{.micro_batches = 1, .chunks_per_stage = 1, .stages = {{
      {.kind = zp::PipelineAction::Kind::forward, .micro_batch = 0, .chunk = 0},
      {.kind = zp::PipelineAction::Kind::backward, .micro_batch = 0, .chunk = 0},
      {.kind = zp::PipelineAction::Kind::weights, .micro_batch = 0, .chunk = 0}}}};
  use(zp::Timeline(schedule, zp::ActionCosts{.forward = 1, .backward = 1, .weights = 1}).idle_share(),
      zp::make_schedule(zp::ScheduleKind::interleaved, 2, 4, 2),
      zp::EngineOptions{
          .seed = 1, .clip = 1.0F, .clip_order = 2.0F, .frozen = {"*"}, .zero_stage = 3, .micro_batches = 2,
          .zero = {.reduce_bucket = 1, .prefetch = 1, .overlap = true, .shard_size = 2, .secondary_size = 2,
                   .gather_bucket = 1, .reduce_scatter = true, .sub_group = 1, .persistence_threshold = 1,
                   .persistence_limit = 1, .live_limit = 1, .reuse_distance = 1,
                   .gradient_dtype = zp::DType::bf16, .reduce_dtype = zp::DType::fp32,
                   .offload_optimizer = true, .offload_parameters = true, .pin_memory = true},
          .pipeline = {.schedule = zp::ScheduleKind::gpipe, .chunks_per_stage = 1, .custom = schedule,
                       .split_after = {"a"}, .dealt = {"*"}, .shared = {"*"}},
          .context = zp::ContextMode::all_to_all,
          .recompute = {.region = zp::Region::core_attn, .exempt = {"*"}},
          .loss_scale = zp::LossScale{.initial = 8.0F, .dynamic = true, .window = 9, .hysteresis = 1,
                                      .consecutive_hysteresis = true, .factor = 2.0F, .minimum = 1.0F,
                                      .grows_late = false},
          .lr_schedule = [](zp::Index) { return 1.0; },
          .lora = zp::LoraOptions{.rank = 8, .alpha = 8.0F, .dropout = 0.0F, .targets = {"*"}, .trainable = {"*"},
                                  .biases = zp::TrainedBiases::adapted, .rank_stabilized = true,
                                  .up_lr_multiplier = 1.0F, .pissa = false, .quick = false, .mixer = false,
                                  .mora = false}},
      zp::BorrowedParameter{.name = "a", .weights = nullptr, .dtype = zp::DType::fp16, .shape = {1},
                            .gradient = nullptr, .gradient_dtype = zp::DType::fp32, .block = "a", .trainable = true,
                            .split_dim = 0, .master = nullptr, .moments = {}},
      zp::Policy<zp::Zero<zp::dynamic>, zp::Autocast<zp::Fp16>, zp::Accumulate<zp::dynamic>, zp::Interleaved<2>,
                 zp::Recompute<zp::Region::full_attn>, zp::OffloadOptimizer, zp::OffloadParameters>{},
      zp::Policy<zp::Fp32, zp::GPipe>{}, zp::Policy<zp::Bf16, zp::OneFOneB>{});
}

void of_runs() {
  use(zp::LoaderOptions{.global_batch = 1, .shuffle_seed = 1, .last_batch = zp::LastBatch::fill, .prefetch = false,
                        .collates_all = true},
      zp::RunPosition{.step = 1, .samples = 1, .data = "a", .notes = {{"a", "b"}}},
      zp::TrainerOptions{
          .steps = 1, .epochs = 1, .epoch_lr = [](zp::Index) { return 1.0; }, .max_skipped = 1, .capture = false,
          .validate_every = {.steps = 1, .epochs = 1}, .validation_batches = 1, .save_to = "a", .save_every = {},
          .saving = {.keep = 1, .background = true, .copy = [](const std::string&) {}, .copy_attempts = 1,
                     .copy_pause = std::chrono::seconds(1), .storage_delay = std::chrono::seconds(1)},
          .resume_from = "a", .restore = zp::Restore::weights, .reset_data = true, .progress = nullptr,
          .steps_per_print = 1, .metrics = "a", .tensorboard = "a",
          .on_step = [](const zp::RunPosition&, const zp::StepReport&) {},
          .on_epoch = [](zp::Index, const zp::Averages&) {},
          .on_validation = [](const zp::RunPosition&, const zp::Averages&) {},
          .on_checkpoint = [](const std::string&) {}, .should_stop = [] { return false; },
          .on_warning = [](const std::string&) {}},
      zp::deepspeed::Caller{
          .mesh = {}, .hidden_size = 1, .micro_batch = 1, .micro_batches = 1, .total_steps = 1,
          .steps_of_data = [](zp::Index batch) { return batch; }, .warmup_steps = 0, .warmup_ratio = 0,
          .precision = zp::DType::bf16, .clip = 1, .lr = 1, .beta1 = 0.9, .beta2 = 0.9, .epsilon = 1,
          .weight_decay = 0, .decay_filter = nullptr, .options = {}});
}

void of_models() {
  use(zp::LlamaConfig{
          .vocabulary = 8, .hidden = 8, .intermediate = 8, .layers = 1, .heads = 1, .kv_heads = 1, .head_size = 8,
          .max_positions = 8, .norm_epsilon = 1.0F, .rope_theta = 1, .rope_scaling = {}, .attention_bias = true,
          .qkv_bias = true, .mlp_bias = true, .tied_head = true, .init_deviation = 1.0F, .padding_id = 0,
          .attention_dropout = 0.0F, .residual_dropout = 0.0F, .learned_positions = true, .global_layer = true,
          .sliding_window = 8, .end_of_document = 0},
      zp::GptConfig{
          .vocabulary = 8, .hidden = 8, .intermediate = 8, .layers = 1, .heads = 1, .max_positions = 8,
          .norm_epsilon = 1.0F, .init_deviation = 1.0F, .embedding_dropout = 0.0F, .attention_dropout = 0.0F,
          .residual_dropout = 0.0F, .fused_qkv = true, .tied_head = true, .causal = true,
          .scales_by_head_size = true, .scales_by_layer = true, .top_query = true, .normed_residual = true,
          .experts = {}, .end_of_document = 0, .unscored_id = 0, .classes = 2, .padding_id = 0},
      zp::DistillationOptions{.labels = 1.0F, .kl = 1.0F, .hidden = 1.0F, .attention = 1.0F, .temperature = 1.0F,
                              .teacher_layers = {0}},
      zp::GenerationOptions{.max_new_tokens = 1, .min_new_tokens = 1, .repetition_penalty = 1.0F,
                            .temperature = 1.0F, .top_k = 1, .top_p = 1.0F, .end_id = 0, .early_finish = true,
                            .seed = 1},
      zp::ExportOptions{.dtype = zp::DType::bf16, .source_folder = "a", .max_file_bytes = 1, .prefix = "a"});
}

void of_plans() {
  use(zp::DryRunOptions{.ranks = zp::DryRunOptions::Ranks::all, .on_cpu = true, .threads = 1},
      zp::SearchOptions{.ranks = 1, .global_batch = 1, .hardware = zp::a100_cluster(), .top = 1, .experts = 1,
                        .zero_stage = 0, .micro_batch = 1, .recompute = zp::Region::none,
                        .schedule = zp::ScheduleKind::zero_bubble},
      zp::LayoutChoice{.mesh = {}, .zero_stage = 0, .micro_batch = 1, .micro_batches = 1,
                       .recompute = zp::Region::full, .schedule = zp::ScheduleKind::one_f_one_b},
      zp::Hardware{.name = "a", .is_cpu = true, .memory = 1, .network_bandwidth = 1});
}
// clang-format on

int main() {
  for (const auto part :
       {of_ranks, of_layers, of_optimizers, of_engines, of_runs, of_models, of_plans})
    part();
  return zp::read_hardware("h100").memory == zp::h100_cluster().memory ? 0 : 1;
}
