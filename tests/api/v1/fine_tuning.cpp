// fine_tuning GPT2_FOLDER TEXT_FOLDER: a DeepSpeed config, LoRA, the trainer, checkpoints, exports
// and generation. It writes into the second folder.

#include <filesystem>
#include <fstream>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;
namespace ds = zp::deepspeed;

int main(int /*argc*/, char** argv) {
  const std::string source = argv[1];
  const std::string out = argv[2];
  std::filesystem::remove_all(out);
  std::filesystem::create_directories(out);
  std::ofstream(out + "/text.txt") << std::string(65, '\t');

  const auto config = std::get<zp::GptConfig>(zp::read_model_config(source));
  zp::check_model_export(config, out + "/merged");
  ds::Config file = ds::Config::parse(R"({"train_batch_size": 4})");
  file.assign("zero_optimization.stage=2");
  const ds::Settings settings = ds::resolve(
      file, {.mesh = {.dp = 2}, .lr = 0.01, .options = {.lora = zp::LoraOptions{.rank = 2}}});
  using Policy = zp::Policy<zp::Zero<2>>;
  ds::check_policy<Policy>(settings);

  const zp::TokenFiles files({out + "/text.txt"}, config.vocabulary);
  const zp::TokenSamples samples(files, 8);
  const auto loss = [](auto& gpt, auto& micro) { return gpt.loss(micro.x, micro.y); };
  bool worked = false;
  zp::launch<zp::Cpu>(settings.mesh, [&](auto& rank) {
    auto engine =
        zp::parallelize<Policy, zp::Gpt<>>(rank, settings.optimizer, settings.options, config);
    zp::load_model(engine, source);
    zp::start_pissa(engine);
    zp::DataLoader data(rank, samples, {.global_batch = settings.global_batch});
    zp::DataLoader held_out(rank, samples, {.global_batch = 2});
    const float before = engine.evaluate(held_out.next(), loss).loss();
    const zp::TrainingResult result =
        zp::Trainer({.epochs = 5, .progress = nullptr}).fit(engine, data, held_out, loss);

    zp::CheckpointSaver saver(rank, out + "/run", {.background = true});
    saver.save(engine, result.position);
    const zp::RunPosition loaded = zp::load_checkpoint(engine, saver.wait());
    zp::check_adapter_export(engine);
    zp::export_adapter(engine, out + "/adapter", {.source_folder = source});
    zp::load_adapter(engine, out + "/adapter");
    zp::merge_adapters(engine);
    zp::export_model(engine, out + "/merged");
    const std::vector<zp::Continuation> made =
        zp::generate(engine, {{9, 9}}, {.max_new_tokens = 3});
    if (rank.index() > 0) return;
    worked = result.validation->loss() < before && loaded.step == 10 && made[0].tokens.size() == 3;
  });
  return worked && zp::find_checkpoint(out + "/run") &&
                 zp::find_position(out + "/run")->step == 10 &&
                 zp::read_adapter_config(out + "/adapter").rank == 2 &&
                 !zp::Safetensors(out + "/merged").names().empty()
             ? 0
             : 1;
}
