#include "zeropar/train/deepspeed.hpp"

#include <fstream>
#include <set>

#include "support/checks.hpp"
#include "support/temp_folder.hpp"

namespace test::deepspeed_test {

namespace ds = zp::deepspeed;
using zp::DType;

TEST_SUITE_BEGIN("deepspeed");

namespace {

using Texts = std::initializer_list<const char*>;

/// `members` is a config without its outer braces.
ds::Settings resolved(const std::string& members, const ds::Caller& caller = {}, Texts sets = {}) {
  ds::Config config = ds::Config::parse("{" + members + "}", "ds.json");
  for (const char* assignment : sets) config.assign(assignment);
  return resolve(config, caller);
}

/// Also checks that the printed settings resolve to themselves, for a caller with other values.
ds::Settings clean(const std::string& members, const ds::Caller& caller = {}, Texts sets = {}) {
  CAPTURE(members);
  ds::Settings settings = resolved(members, caller, sets);
  for (const ds::Warning& warning : settings.warnings) FAIL_CHECK(warning.message);
  CHECK(settings.json.find("\"auto\"") == std::string::npos);
  const ds::Settings again =
      resolve(ds::Config::parse(settings.json), {.mesh = caller.mesh, .clip = 7, .lr = 7});
  CHECK(again.json == settings.json);
  CHECK(again.warnings.empty());
  return settings;
}

std::string refusal(const std::string& members, const ds::Caller& caller = {}, Texts sets = {}) {
  return error_of([&] { resolved(members, caller, sets); });
}

/// The one warning about `extra`, which must change nothing.
std::string warning(const std::string& members, const char* extra, const ds::Caller& caller = {}) {
  CAPTURE(extra);
  const ds::Settings settings = resolved(members, caller, {extra});
  REQUIRE(settings.warnings.size() == 1);
  const ds::Settings again = resolve(ds::Config::parse(settings.json), caller);
  CHECK(again.json == resolved(members, caller).json);
  return settings.warnings[0].message;
}

void check_rates(const ds::Settings& settings, std::initializer_list<double> rates) {
  Index updates = 0;
  for (const double rate : rates)
    CHECK(settings.options.lr_schedule(updates++) ==
          doctest::Approx(rate).epsilon(1e-4).scale(1e-9));
}

}  // namespace

TEST_CASE("a file as people write it gives the clean file's result") {
  const ds::Settings expected =
      clean(R"("gradient_accumulation_steps": 8, "bf16": {"enabled": true},
      "zero_optimization": {"stage": 3, "reduce_bucket_size": 200000000, "overlap_comm": false,
        "stage3_max_live_parameters": 5, "stage3_gather_16bit_weights_on_model_save": true,
        "offload_optimizer": {"device": "cpu"}})");
  const TempFolder folder;
  const std::string text =
      "\xEF\xBB\xBF# it's a \"comment\" {\r\n{ // another\r\n"
      "  \"_comment\": \"http://x/#y /* \\\" \xE9\",\r\n"
      "  gradient_accumulation_steps: \"8\" /* no comma,\r\n and no quotes */\r\n"
      "  'bfloat16': {'enabled': 'True'},\r\n"
      "  \"zero_optimization\": {\"stage\": 3.0, \"reduce_bucket_size\": 2e8#\r\n"
      "    \"overlap_comm\": False, \"max_live_parameters\": 5, \"cpu_offload\": true,\r\n"
      "    \"stage3_gather_fp16_weights_on_model_save\": 1,},\r\n} // end";
  const ds::Settings settings = resolve(ds::Config::read(folder.write("ds.json", text)));
  CHECK(settings.json == expected.json);
  CHECK(settings.warnings.empty());

  CHECK(clean(R"("zero_optimization": true, "allgather_size": 7)").json ==
        clean(R"("zero_optimization": {"stage": 1, "allgather_bucket_size": 7})").json);
  CHECK(clean(R"("zero_optimization": false)").json == clean("").json);
  CHECK(std::get<zp::AdamW>(
            clean("optimizer: {params: {betas: [0.9\n0.12345678901234568,]}}").optimizer)
            .beta2 == 0.12345678901234568);
}

TEST_CASE("syntax errors give line and column, and duplicates their path") {
  const auto error = [](const std::string& text) {
    return error_of([&] { ds::Config::parse(text, "ds.json"); });
  };
  check_mentions(error("{\n # c\n  a: 1 b: 2}"), {"ds.json", "line 3, column 8"});
  check_mentions(error("{\n\"a\": tru}"), {"line 2, column 6"});
  check_mentions(error("{\n\"a\": \"open\n}"), {"line 2, column 11"});
  check_mentions(error("{\"a\": 1,, \"b\": 2}"), {"line 1, column 9"});
  check_mentions(error("{\"a\": 1}\n}"), {"line 2, column 1"});
  check_mentions(error("{\"a\": {\n"), {"truncated", "line 2"});
  check_mentions(error("{\"a"), {"truncated"});
  check_mentions(error("{\n /* \"a\": 1}"), {"comment at line 2, column 2"});
  check_mentions(error("[1]"), {"must hold a JSON object"});
  check_mentions(error(R"({a\: }}})"), {"line 1, column 2"});
  check_mentions(error("{\"a\": 1,\n a: 1}"), {"duplicate", " a ", "line 2, column 2"});
  check_mentions(error(R"({"x": [{"k": 1}, {"y": {"k": 1, "\u006b": 2}}]})"),
                 {"duplicate", "x.y.k"});
  check_mentions(error("{\"a\": " + std::string(100'000, '[')), {"deeper than the limit of 32"});
  check_mentions(error("{" + std::string(1 << 20, ' ') + "}"), {"limit", "1048576"});
}

TEST_CASE("wrong types and contradictions are errors with paths and values") {
  check_mentions(refusal("gradient_clipping: true"),
                 {"ds.json: gradient_clipping", "number", "true"});
  check_mentions(refusal("gradient_clipping: 'nan'"), {"gradient_clipping", "nan"});
  check_mentions(refusal("zero_optimization: {stage: 4}"),
                 {"zero_optimization.stage", "0 to 3", "4"});
  check_mentions(refusal("zero_optimization: {sub_group_size: 1.5}"), {"sub_group_size", "1.5"});
  check_mentions(refusal("zero_optimization: 2"), {"zero_optimization must be an object"});
  check_mentions(refusal("bfloat16: {enabled: 'maybe'}"), {"bfloat16.enabled", "maybe"});
  check_mentions(refusal("optimizer: {params: {betas: [0.9, 1]}}"), {"betas", "[0.9, 1]"});
  check_mentions(refusal("fp16: {enabled: true}", {}, {"bf16.enabled=true"}),
                 {"fp16.enabled = true (ds.json) contradicts bf16.enabled = true (-o)"});
  check_mentions(refusal("fp16: {enabled: true}, torch_autocast: {enabled: true, dtype: 'bf16'}"),
                 {"torch_autocast.dtype", "fp16.enabled"});
  check_mentions(refusal("bf16: {enabled: true}, amp: {enabled: true}"), {"amp.enabled", "bf16"});
  check_mentions(
      refusal("zero_optimization: {cpu_offload: true, offload_optimizer: {device: 'none'}}"),
      {"zero_optimization.cpu_offload", "offload_optimizer.device", "none"});
  check_mentions(refusal("fp16: {enabled: true, min_loss_scale: 0}"), {"fp16.min_loss_scale = 0"});
  check_mentions(refusal("fp16: {enabled: true, min_loss_scale: 4, initial_scale_power: 1}"),
                 {"min_loss_scale = 4", "initial_scale_power = 1"});
  check_mentions(refusal("data_types: {grad_accum_dtype: 'bf16'}, communication_data_type: 'fp16'"),
                 {"grad_accum_dtype", "communication_data_type"});
  check_mentions(refusal("optimizer: {type: 'SGD', params: {nesterov: true}}"),
                 {"nesterov", "momentum"});
  check_mentions(refusal("optimizer: {type: 'Lamb', params: {min_coeff: 20}}"),
                 {"20", "max_coeff"});
  clean("fp16: {enabled: false, min_loss_scale: 0}");
}

TEST_CASE("what cannot be honoured is refused by name, but only where it would act") {
  check_mentions(refusal("zero_optimization: {stage: 3, offload_param: {device: 'nvme'}}"),
                 {"zero_optimization.offload_param.device", "offload_param.nvme_path"});
  check_mentions(
      refusal("zero_optimization: {stage: 3, offload_optimizer: {device: 'cpu', ratio: 0}}"),
      {"offload_optimizer.ratio = 0"});
  check_mentions(refusal("bf16: {enabled: true, bf16_master_weights_and_grads: true}"),
                 {"bf16_master_weights_and_grads"});
  check_mentions(refusal("optimizer: {type: 'OneBitAdam'}"),
                 {"optimizer.type", "OneBitAdam", "Lamb"});
  check_mentions(refusal("scheduler: {type: 'OneCycle'}"), {"scheduler.type", "WarmupCosineLR"});
  check_mentions(refusal("optimizer: {params: {max_grad_norm: 1}}"), {"gradient_clipping"});
  check_mentions(refusal("compression_training: {a: {enabled: false}, b: {c: {enabled: true}}}"),
                 {"compression_training (ds.json) is not supported"});
  clean(
      "compression_training: {a: {enabled: false}}, zero_optimization: {zero_quantized_weights: "
      "false}");

  const char* on_host = "activation_checkpointing.cpu_checkpointing=true";
  check_mentions(warning("", on_host), {"cpu_checkpointing", "recomputes"});
  check_mentions(refusal("", {.options = {.recompute = {.region = zp::Region::full}}}, {on_host}),
                 {"cpu_checkpointing", "not supported"});
}

TEST_CASE("a key on which DeepSpeed fails is an error, and one error lists all with their cures") {
  const std::string file =
      "optimizer: {type: 'Adam', params: {learning_rate: 0.1, momentum: 0.9, max_grad_norm: 1}}, "
      "bf16: {enabled: true, loss_scale: 8}, data_types: {param_dtype: 'fp32'}, "
      "gradient_allreduce_op: 'sum', gradient_clipping: 'high', "
      "zero_optimization: {stage: 3, overlap_com: true, offload_param: {device: 'nvme'}}";
  check_mentions(
      refusal(file),
      {"9 keys are refused",
       "learning_rate; remove it, or use the nearest valid key, optimizer.params.lr",
       "momentum = 0.9 (ds.json) needs the optimizer SGD", "belongs in gradient_clipping",
       "key, fp16.loss_scale", "param_dtype = \"fp32\"", "gradient_allreduce_op = \"sum\"",
       "gradient_clipping must be", "key, zero_optimization.overlap_comm", "nvme_path"});
  clean("gradient_allreduce_op: 'mean', bf16: {enabled: true}, data_types: {param_dtype: 'bf16'}");
  clean("bf16: {loss_scale: 8}, fp16: {unknown: 'auto'}", {}, {"bf16.loss_scale=null"});
  const char* with_momentum = "optimizer: {type: 'SGD', params: {momentum: 0.9}}";
  CHECK(resolved(with_momentum, {}, {"optimizer.type=Adam"}).warnings.size() == 1);
}

TEST_CASE("unknown, misplaced and idle keys get one warning each, and change nothing") {
  check_mentions(warning("", "max_grad_norm=1"), {"key is gradient_clipping"});
  check_mentions(warning("", "stage=3"), {"key is zero_optimization.stage"});
  check_mentions(warning("", "zero_optimisation={stage: 3}"), {"key is zero_optimization"});
  const std::string second = "zero_optimization: {stage: 2}";
  check_mentions(warning(second, "zero_optimization.offload_param.device=cpu"),
                 {"offload_param.device", "stage 3"});
  check_mentions(warning(second, "zero_optimization.max_live_parameters=9"),
                 {"max_live", "stage 3"});
  check_mentions(warning(second, "zero_optimization.zero_hpz_partition_size=2"),
                 {"hpz", "stage 3"});
  check_mentions(warning("", "zero_optimization.cpu_offload=true"),
                 {"cpu_offload", "stage 1, 2 or 3"});
  check_mentions(warning("", "zero_optimization.mics_shard_size=2"), {"mics", "stage 1, 2 or 3"});
  check_mentions(warning("", "optimizer.params.momentum=0.9"), {"momentum", "SGD"});
  check_mentions(warning("", "optimizer.params.adam_w_mode=false"), {"adam_w_mode"});
  check_mentions(warning("", "wandb={enabled: true, project: 'a'}"), {"wandb"});
  CHECK_FALSE(resolved(second, {}, {"zero_optimization.cpu_offload_param=1"})
                  .options.zero.offload_parameters);

  const ds::Settings dotted = resolved(R"("zero_optimization.stage": 3)");
  CHECK(dotted.options.zero_stage == 0);
  CHECK(dotted.warnings.size() == 1);
  const ds::Settings both = resolved("bfloat16: {enabled: true}, bf16: {enabled: false}");
  CHECK(both.compute == DType::fp32);
  CHECK(both.warnings.at(0).path == "bfloat16");
  std::string many;
  for (int i = 0; i < 5000; ++i) many += concat("k", i, ": 0,");
  CHECK(resolved(many).warnings.size() == ds::Config::max_warnings + 1);
}

TEST_CASE("keys that only tune what is off are not idle") {
  for (const char* stage : {"zero_optimization.stage=0", "zero_optimization.stage=3"}) {
    clean(
        R"(fp16: {enabled: false, loss_scale_window: 500, auto_cast: false}, tensorboard: {enabled: false}
        zero_optimization: {allgather_bucket_size: 5e8, reduce_scatter: true, round_robin_gradients: true
          offload_param: {device: 'none', pin_memory: true}, mics_shard_size: -1})",
        {}, {stage});
  }
}

TEST_CASE("any two batch sizes give the third, and only data ranks count") {
  const ds::Caller caller{.mesh = {.dp = 2, .tp = 2}};
  const auto sizes = [&](const std::string& members, const ds::Caller& who) {
    const ds::Settings s = clean(members, who);
    return concat(s.global_batch, " ", s.micro_batch, " ", *s.options.micro_batches);
  };
  const std::string total = "train_batch_size: 32,", micro = "train_micro_batch_size_per_gpu: 4,";
  CHECK(sizes(total + micro, caller) == "32 4 4");
  CHECK(sizes(total + "gradient_accumulation_steps: 2", caller) == "32 8 2");
  CHECK(sizes(micro + "gradient_accumulation_steps: 3", caller) == "24 4 3");
  CHECK(sizes(total, caller) == "32 16 1");
  CHECK(sizes(micro, caller) == "8 4 1");
  CHECK(sizes(total + micro, {.mesh = {.dp = 2, .pp = 2, .cp = 2}}) == "32 4 4");
  check_mentions(
      refusal(total + micro + "gradient_accumulation_steps: 3", caller),
      {"train_batch_size = 32", "per_gpu = 4", "steps = 3", "2 data-parallel ranks is 24"});
  check_mentions(refusal(total, {.mesh = {.dp = 3}}), {"= 32", "3 data-parallel ranks"});
  check_mentions(refusal("train_batch_size: 1e15"), {"1000000000000000", "1048576"});

  const std::string open =
      "train_micro_batch_size_per_gpu: 'auto', gradient_accumulation_steps: 'auto',";
  CHECK(sizes(open + "train_batch_size: 'auto'", caller) == "2 1 1");
  CHECK(sizes(open, {.mesh = {.dp = 2}, .micro_batch = 3, .micro_batches = 5}) == "30 3 5");
  CHECK(sizes(open + total, {.micro_batch = 8}) == "32 8 4");
}

TEST_CASE("auto comes from the model, the caller, or a stated default") {
  const std::string members =
      R"(gradient_clipping: 'auto', fp16: {enabled: 'auto'}, bf16: {enabled: 'auto'}
      optimizer: {type: 'AdamW', params: {lr: 'auto', betas: 'auto', eps: 'auto', weight_decay: 'auto'}}
      zero_optimization: {stage: 3, reduce_bucket_size: 'auto', stage3_prefetch_bucket_size: 'auto'
        stage3_param_persistence_threshold: 'auto', stage3_max_live_parameters: 'auto'})";
  const ds::Settings bare = clean(members);
  CHECK(bare.options.clip == 1.0F);
  CHECK(bare.compute == DType::fp32);
  CHECK(std::get<zp::AdamW>(bare.optimizer).lr == 5e-5F);
  check_mentions(bare.json, {"\"gradient_clipping\": 1,", "\"reduce_bucket_size\": 500000000",
                             "prefetch_bucket_size\": 50000000,", "live_parameters\": 1000000000"});

  const ds::Caller caller{.hidden_size = 15,
                          .precision = DType::bf16,
                          .clip = 0.5,
                          .lr = 0.25,
                          .beta2 = 0.95,
                          .epsilon = 1e-6,
                          .weight_decay = 0.125};
  const ds::Settings filled = clean(members, caller);
  CHECK(filled.options.clip == 0.5F);
  CHECK(filled.compute == DType::bf16);
  CHECK(filled.options.zero.reduce_bucket == 225);
  CHECK(filled.options.zero.prefetch == 202);
  CHECK(filled.options.zero.persistence_threshold == 150);
  const auto& adam = std::get<zp::AdamW>(filled.optimizer);
  CHECK(concat(adam.lr, " ", adam.beta2, " ", adam.epsilon, " ", adam.weight_decay) ==
        "0.25 0.95 1e-06 0.125");
  CHECK(clean(members, caller, {"fp16.enabled=true"}).compute == DType::fp16);

  // Absent keys have DeepSpeed's defaults, and not the caller's.
  const ds::Settings absent = clean("optimizer: {type: 'Adam'}", caller);
  CHECK(absent.compute == DType::fp32);
  CHECK(absent.options.clip == 1.0F);
  CHECK(absent.options.zero.reduce_bucket == 500'000'000);
  CHECK(absent.options.zero.overlap == false);
  CHECK(std::get<zp::AdamW>(absent.optimizer).lr == 1e-3F);
  CHECK(std::get<zp::AdamW>(absent.optimizer).beta2 == 0.999);
  CHECK(std::get<zp::AdamW>(clean("", caller).optimizer).beta2 == 0.95);
}

TEST_CASE("with no file the caller's and the engine's values stay, also through printing") {
  ds::Config config;
  config.assign("zero_optimization.stage=3");
  const ds::Settings direct = resolve(config, {.precision = DType::bf16, .options = {.seed = 9}});
  CHECK(direct.options.seed == 9);
  for (const ds::Settings& settings : {direct, resolve(ds::Config::parse(direct.json))}) {
    const zp::ZeroOptions& zero = settings.options.zero;
    CHECK(settings.compute == DType::bf16);
    CHECK_FALSE((zero.reduce_bucket || zero.gather_bucket || zero.prefetch || zero.live_limit));
    CHECK(zero.reuse_distance + zero.persistence_threshold == 0);
    CHECK(zero.sub_group == zp::ZeroOptions{}.sub_group);
  }
}

TEST_CASE("overrides replace keys and blocks, under any name, and can mend a file") {
  const std::string members = "zero_optimization: {stage: 2, cpu_offload: true}";
  CHECK(clean(members, {}, {"zero_optimization.stage=3", " zero_optimization.stage = 1 "})
            .options.zero_stage == 1);
  for (const char* off :
       {"zero_optimization.offload_optimizer.device=none", "zero_optimization={stage: 2}",
        "zero_optimization.offload_optimizer=null", "zero_optimization.cpu_offload=false"})
    CHECK_FALSE(clean(members, {}, {off}).options.zero.offload_optimizer);
  CHECK(clean("bf16: {enabled: true}", {}, {"bfloat16.enabled=false"}).compute == DType::fp32);
  CHECK(clean("gradient_clipping: true, fp16: 3", {}, {"gradient_clipping=2", "fp16.enabled=0"})
            .options.clip == 2.0F);
  check_mentions(refusal("", {}, {"stage"}), {"-o stage", "key.path=value"});
  check_mentions(refusal("", {}, {"gradient_clipping="}), {"-o: gradient_clipping"});
  check_mentions(refusal("", {}, {"optimizer.params.betas=[0.9"}), {"betas", "truncated"});
}

TEST_CASE("each of ZeRO's keys reaches its option") {
  const ds::Caller eight{.mesh = {.dp = 4, .cp = 2}};
  const std::string members = R"(communication_data_type: 'BF16', steps_per_print: 1e2
      zero_optimization: {stage: 3, reduce_bucket_size: 1, allgather_bucket_size: 2, sub_group_size: 3
        prefetch_bucket_size: 4, param_persistence_threshold: 5, model_persistence_threshold: 6
        max_live_parameters: 7, max_reuse_distance: 9223372036854775807, reduce_scatter: false
        mics_shard_size: 4, zero_hpz_partition_size: 2
        offload_optimizer: {device: 'cpu'}, offload_param: {device: 'cpu', pin_memory: false}})";
  const ds::Settings settings = clean(members, eight);
  const zp::ZeroOptions& z = settings.options.zero;
  CHECK(concat(*z.reduce_bucket, *z.gather_bucket, z.sub_group, *z.prefetch,
               z.persistence_threshold, *z.persistence_limit, *z.live_limit, *z.shard_size,
               z.secondary_size) == "123456742");
  CHECK(z.reuse_distance == Index{1} << 53);
  CHECK((z.overlap == true && !z.reduce_scatter && z.offload_optimizer && z.offload_parameters &&
         !z.pin_memory));
  CHECK((z.reduce_dtype == DType::bf16 && z.gradient_dtype == DType::fp32));
  CHECK(settings.steps_per_print == 100);
  CHECK(clean(members, eight, {"zero_optimization.sub_group_size=0"}).options.zero.sub_group ==
        1 << 24);
  CHECK(clean("data_types: {grad_accum_dtype: 'half'}").options.zero.gradient_dtype == DType::fp16);
  CHECK(resolved(members, eight, {"zero_optimization.offload_optimizer.pin_memory=true"})
            .warnings.size() == 1);
  check_mentions(refusal(members, {.mesh = {.dp = 6}}), {"mics_shard_size = 4", "6 replicas"});
  check_mentions(refusal(members, eight, {"zero_optimization.zero_hpz_partition_size=3"}),
                 {"= 3", "4 ranks"});

  const std::string split = "tensor_parallel: {autotp_size: 2}";
  CHECK(to_string(clean(split, {.mesh = {.dp = 3}}).mesh) == "dp=3,tp=2");
  check_mentions(refusal(split, {.mesh = {.tp = 4}}), {"autotp_size = 2", "tp=4"});
}

TEST_CASE("precisions and loss scales") {
  const auto dtypes = [](const std::string& members) {
    const ds::Settings s = clean(members);
    return concat(s.compute, " ", s.products, s.options.loss_scale ? " scaled" : "");
  };
  CHECK(dtypes("bf16: {enabled: true}, fp16: {loss_scale: 8}") == "bf16 bf16");
  CHECK(dtypes("torch_autocast: {enabled: true, dtype: 'torch.bfloat16'}") == "fp32 bf16");
  CHECK(dtypes("torch_autocast: {enabled: true}") == "fp32 fp16 scaled");
  CHECK(dtypes("torch_autocast: {enabled: true}, bf16: {enabled: true}") == "bf16 bf16");
  CHECK(dtypes("amp: {enabled: true}") == "fp32 fp16 scaled");
  CHECK(dtypes("amp: {enabled: true, opt_level: 'O2'}") == "fp16 fp16 scaled");
  CHECK(dtypes("amp: {enabled: false, opt_level: 'O3'}") == "fp32 fp32");

  const std::string members = R"(fp16: {enabled: true, initial_scale_power: 32, loss_scale_window: 7
      hysteresis: 3, consecutive_hysteresis: true, min_loss_scale: 0.5})";
  const zp::LossScale s = *clean(members).options.loss_scale;
  CHECK((s.dynamic && s.initial == 0x1p32F && s.window == 7 && s.hysteresis == 3));
  CHECK((s.consecutive_hysteresis && s.minimum == 0.5F));
  const zp::LossScale fixed = *clean(members, {}, {"fp16.loss_scale=128"}).options.loss_scale;
  CHECK((!fixed.dynamic && fixed.initial == 128.0F));
}

TEST_CASE("optimizers mean what they mean in DeepSpeed") {
  const auto optimizer = [](const char* type, const char* params) {
    return clean(concat("optimizer: {type: '", type, "', params: {", params, "}}")).optimizer;
  };
  CHECK(std::get<zp::AdamW>(optimizer("adam", "")).bias_correction);
  CHECK_FALSE(std::get<zp::Adam>(optimizer("Adam", "adam_w_mode: false, bias_correction: false"))
                  .bias_correction);
  const auto lamb = std::get<zp::Lamb>(optimizer("LAMB", "max_coeff: 0.3"));
  CHECK(lamb.bias_correction == zp::Lamb::BiasCorrection::rate);
  CHECK((lamb.epsilon == 1e-8F && lamb.min_ratio == 0.01F && lamb.max_ratio == 0.3F));
  CHECK(std::get<zp::Lamb>(optimizer("Lamb", "bias_correction: false")).bias_correction ==
        zp::Lamb::BiasCorrection::none);
  const auto sgd = std::get<zp::Sgd>(optimizer("SGD", "lr: 0.1, momentum: 0.9, nesterov: true"));
  CHECK((sgd.lr == 0.1F && sgd.momentum == 0.9F && sgd.nesterov && sgd.decay_filter));
  CHECK_FALSE(std::get<zp::AdamW>(clean("", {.decay_filter = nullptr}).optimizer).decay_filter);
}

TEST_CASE("schedulers give DeepSpeed's rates") {
  const auto with = [](const char* type, const char* params, const ds::Caller& caller = {}) {
    return clean(concat("optimizer: {params: {lr: 2}}, scheduler: {type: '", type, "', params: {",
                        params, "}}"),
                 caller);
  };
  check_rates(with("WarmupDecayLR", "warmup_max_lr: 1, warmup_num_steps: 4, total_num_steps: 8"),
              {0, 0, 0.5, 0.7925, 1, 1, 0.75, 0.5, 0.25, 0});
  check_rates(with("WarmupLR", "warmup_min_lr: 1, warmup_num_steps: 2, warmup_type: 'linear'"),
              {1, 1, 1.5, 2, 2});
  check_rates(with("WarmupDecayLR", "warmup_num_steps: 2, total_num_steps: 9"), {0, 0, 1e-3});
  check_rates(
      with("WarmupCosineLR",
           "warmup_num_steps: 2, total_num_steps: 4, warmup_min_ratio: 0.25, cos_min_ratio: 0.5"),
      {0, 0.5, 2, 1.5, 1, 1});
  check_rates(
      with("LinearWarmup", "warmup_num_steps: 2, decay: 'linear', end_lr: 1", {.total_steps = 4}),
      {0, 1, 2, 1.5, 1, 1});

  const char* open = "warmup_max_lr: 'auto', warmup_num_steps: 'auto', total_num_steps: 'auto'";
  check_rates(with("WarmupDecayLR", open, {.total_steps = 4}), {2, 2, 1.5, 1});
  check_mentions(with("WarmupDecayLR", open,
                      {.micro_batch = 4,
                       .total_steps = 99,
                       .steps_of_data = [](zp::Index batch) { return (40 / batch) + 1; },
                       .warmup_ratio = 0.2})
                     .json,
                 {"\"warmup_num_steps\": 3,", "\"total_num_steps\": 11\n"});
  check_mentions(error_of([&] { with("WarmupDecayLR", open); }),
                 {"total_num_steps", "total_steps"});
  CHECK_FALSE(clean("").options.lr_schedule);
}

TEST_CASE("a config picks the first policy that can run it, or hears of those that are built in") {
  using Fixed = zp::Policy<zp::Zero<2>, zp::Bf16, zp::Accumulate<4>, zp::OffloadOptimizer>;
  using Any = zp::Policy<zp::Zero<zp::dynamic>, zp::Bf16, zp::Accumulate<zp::dynamic>>;
  using Mixed = zp::Policy<zp::Autocast<zp::Bf16>>;
  const std::string members =
      "gradient_accumulation_steps: 4, bf16: {enabled: true}, zero_optimization: {stage: 2, "
      "cpu_offload: true}";
  const auto picks = [](const ds::Settings& settings) {
    std::string called;
    ds::select_policy<Fixed, Any, Mixed>(settings, [&]<class Policy>(Policy /*policy*/) {
      called += std::is_same_v<Policy, Fixed> ? "fixed"
                : std::is_same_v<Policy, Any> ? "any"
                                              : "mixed";
    });
    return called;
  };
  CHECK(picks(clean(members)) == "fixed");
  for (const char* change : {"zero_optimization.stage=3", "gradient_accumulation_steps=2",
                             "zero_optimization.cpu_offload=false"})
    CHECK(picks(clean(members, {}, {change})) == "any");
  CHECK(picks(clean("torch_autocast: {enabled: true, dtype: 'bfloat16'}")) == "mixed");
  check_mentions(error_of([&] { picks(clean("")); }),
                 {"asks for Policy<Zero<0>, Fp32, Accumulate<1>>",
                  "Policy<Zero<2>, Bf16, Accumulate<4>, OffloadOptimizer>; Policy<Zero<dynamic>",
                  "Autocast<Bf16>"});
  CHECK_NOTHROW(ds::check_policy<Fixed>(clean(members)));
  CHECK_THROWS_AS(ds::check_policy<Mixed>(clean(members)), zp::Error);
}

TEST_CASE("the manual's table has every key once, with its status") {
  namespace keys = zp::detail::ds;
  std::ifstream manual(ZEROPAR_DOCS "/deepspeed.md");
  std::multiset<std::string> listed, known;
  std::string line, table;
  while (std::getline(manual, line) && line != "## Every key") continue;
  while (std::getline(manual, line)) {
    if (!line.starts_with("| `")) continue;
    table += line;
    const std::size_t bar = line.find(" | ");
    const std::string status = line.substr(bar + 3, line.find(" | ", bar + 3) - bar - 3);
    std::string path;
    for (std::size_t open = line.find('`'); open < bar;) {
      const std::size_t close = line.find('`', open + 1);
      const std::string name = line.substr(open + 1, close - open - 1);
      path = name.starts_with('.') ? concat(keys::parent_of(path), name) : name;
      listed.insert(concat(path, ": ", status));
      open = line.find('`', close + 1);
    }
  }
  for (const keys::Key& key : keys::all_keys()) {
    constexpr std::array statuses{"honoured", "not needed", "ignored with a warning", "refused"};
    if (key.type.kind == keys::Kind::block) continue;
    known.insert(concat(key.path, ": ", statuses.at(static_cast<std::size_t>(key.treatment))));
  }
  for (const std::string& row : known) CHECK_MESSAGE(listed.count(row) == 1, row);
  for (const std::string& row : listed) CHECK_MESSAGE(known.count(row) == 1, row);
  for (const keys::OldName& old : keys::old_names)
    CHECK_MESSAGE(table.find(concat('`', keys::name_of(old.path), '`')) != std::string::npos,
                  concat(old.path));
}

TEST_CASE("nvme, Muon and 16-bit optimizer states reach the engine's options") {
  const auto settings = resolved(
      "bf16: {enabled: true, bf16_optimizer_states: true}, "
      "optimizer: {type: 'Muon', params: {momentum: 0.5, ns_steps: 3}}, "
      "zero_optimization: {stage: 3, offload_optimizer: {device: 'nvme', nvme_path: '/a'}, "
      "offload_param: {device: 'cpu', nvme_path: '/b'}}");
  const zp::ZeroOptions& zero = settings.options.zero;
  CHECK((zero.offload_optimizer && zero.offload_parameters && !zero.offload_gradients));
  CHECK(zero.offload_paths.optimizer == "/a");
  CHECK(zero.offload_paths.parameters.empty());
  CHECK(zero.state_dtype == zp::DType::bf16);
  CHECK(std::get<zp::Muon>(settings.optimizer).momentum == 0.5F);
  CHECK(std::get<zp::Muon>(settings.optimizer).steps == 3);
}

TEST_CASE("settings that depend on their surroundings resolve as in DeepSpeed") {
  const std::string third = "zero_optimization: {stage: 3, zero_hpz_partition_size: 8}";
  CHECK(resolved(third, {.mesh = {.dp = 2}}).options.zero.secondary_size == 2);
  check_mentions(
      warning("zero_optimization: {stage: 2}", "zero_optimization.offload_param.device=nvme"),
      {"stage 3"});

  const std::string torch = "optimizer: {type: 'AdamW', params: {torch_adam: true}}";
  CHECK(std::get<zp::AdamW>(resolved(torch).optimizer).weight_decay == 0.01F);

  const std::string warm = "scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 0.5}}";
  const ds::Settings overridden = resolved(warm, {}, {"optimizer.params.lr=1e-5"});
  REQUIRE(overridden.warnings.size() == 1);
  check_mentions(overridden.warnings[0].message, {"optimizer.params.lr", "warmup_max_lr"});

  const ds::Caller own{.precision = zp::DType::fp16,
                       .options = {.loss_scale = {{.window = 7, .factor = 4}}}};
  const zp::LossScale scale = *resolve(ds::Config(), own).options.loss_scale;
  CHECK(scale.window == 7);
  CHECK(scale.factor == 4);
}

}  // namespace test::deepspeed_test
