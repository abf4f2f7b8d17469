// The fields that 1.1 adds to the options structs, in the order that designated initialisers depend
// on.

#include <zeropar/planner.hpp>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

static_assert(ZEROPAR_VERSION >= 10100);

template <class... Ts>
void use(const Ts&... /*values*/) {}

// clang-format off
void of_ranks() {
  use(zp::LaunchOptions{.rendezvous = "a", .attention = zp::AttentionKernels::cudnn, .ignores_launcher = true},
      zp::CudaAttachOptions{.on_failure = [] {}, .attention = zp::AttentionKernels::builtin},
      zp::AttentionKernels::automatic);
}

void of_layers() {
  use(zp::RotaryScaling{.kind = zp::RotaryScaling::Kind::yarn, .original_context = 8, .beta_slow = 1, .beta_fast = 32,
                        .truncates = false, .short_factors = {}, .long_factors = {}, .attention_factor = 1.0},
      zp::RotaryScaling::Kind::longrope, zp::Gate::softmax,
      zp::ConvOptions<zp::Index>{.kernel = 3, .stride = 2, .padding = 1, .bias = true, .init = zp::Init::normal(1.0F)},
      zp::CheckOptions{.layouts = {}, .not_differentiated = {"*"}, .engine = {}},
      &zp::Scope::adapted_on_request, &zp::Scope::part_of);
}

void of_engines() {
  use(zp::EngineOptions{
          .zero = {.pin_memory = true, .offload_gradients = true,
                   .offload_paths = {.optimizer = "a"}, .state_dtype = zp::DType::bf16},
          .lora = zp::LoraOptions{.mora = false, .up_bias = true, .tying = zp::Tying::adapter},
          .max_skipped = 0, .keeps_reference = true, .fp8 = true, .awaits_weights = true},
      zp::BorrowedParameter{.name = "a", .moments = {}, .may_be_unsaved = true},
      zp::Muon::Scaling::match_rms_adamw, zp::Muon::Scaling::original);
}

void of_runs() {
  use(zp::TrainerOptions{.on_warning = [](const std::string&) {}, .save_interval = std::chrono::seconds(1),
                         .interim_interval = std::chrono::seconds(1), .start_sample = 1,
                         .on_start = [] {}, .on_finish = [] {}},
      zp::ExportOptions{.prefix = "a", .overwrite = true},
      zp::Hardware{.name = "a", .groups_overlap = true, .disk_bandwidth = 1, .products8 = 1});
}

void of_models() {
  use(zp::LlamaConfig{
          .end_of_document = 0, .full_layers = {0}, .window_rope_theta = 1, .rotary_share = 0.5,
          .norms = zp::NormPlaces::around, .norm_gain = zp::NormGain::one_plus_weight,
          .query_key_norm = zp::QueryKeyNorm::per_head, .activation = zp::Activation::gelu,
          .scales_embeddings = true, .score_size = 8, .score_cap = 1.0F, .logit_cap = 1.0F,
          .fused_projections = true, .experts = {}, .expert_intermediate = 8, .dense_layers = {0}},
      zp::GptConfig{.padding_id = 0, .single_label = false},
      zp::Family{.model_type = "a", .architecture = "A", .defaults = {}, .keys = {}, .spelling = {},
                 .other_spellings = {}, .container = {}, .renames_only_files = true});
}
// clang-format on

int main() {
  for (const auto part : {of_ranks, of_layers, of_engines, of_runs, of_models}) part();
  return zp::read_hardware("h100").products8 > zp::read_hardware("h100").products16 ? 0 : 1;
}
