// preferences GPT2_FOLDER OUTPUT_FOLDER: an adapter learns from packed examples, and then from
// preferences. It writes into the second folder.

#include <cmath>
#include <filesystem>
#include <fstream>
#include <numbers>
#include <source_location>
#include <stdexcept>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;
using namespace std::chrono_literals;

void require(bool holds, std::source_location at = std::source_location::current()) {
  if (!holds) throw std::runtime_error("line " + std::to_string(at.line()) + " does not hold");
}

bool is_refused(const auto& call) {
  try {
    call();
  } catch (const zp::Error&) {
    return true;
  }
  return false;
}

template <class T>
void put(std::ofstream& file, T value) {
  file.write(reinterpret_cast<const char*>(&value), sizeof value);
}

// This writes Megatron's two files, with one document for each text.
void write_tokens(const std::string& name, const zp::TokenRows& texts) {
  std::ofstream tokens(name + ".bin", std::ios::binary), index(name + ".idx", std::ios::binary);
  index.write("MMIDIDX\0\0\1\0\0\0\0\0\0\0\4", 18);  // Version 1 has 32-bit ids under the code 4.
  put(index, std::ssize(texts));
  put(index, std::ssize(texts) + 1);
  for (const auto& text : texts) put(index, static_cast<std::int32_t>(text.size()));
  for (const auto& text : texts) {
    put<std::int64_t>(index, tokens.tellp());
    for (const zp::Token token : text) put(tokens, token);
  }
  for (std::int64_t i = 0; i <= std::ssize(texts); ++i) put(index, i);
}

int main(int /*argc*/, char** argv) {
  const std::string source = argv[1];
  const std::string out = argv[2];
  std::filesystem::remove_all(out);
  std::filesystem::create_directories(out);
  const zp::GptConfig config = zp::read_gpt_config(source);

  write_tokens(out + "/examples",
               {{1, 2, 3, 4}, {5, 6, 7}, {2, 3, 4, 5}, std::vector(20, 9), {6, 7, 8}});
  const zp::TokenFiles files({out + "/examples.bin"}, config.vocabulary);
  require(is_refused([&] { return zp::PackedSamples(files, files.documents(), 8); }));
  const zp::PackedSamples examples(files, files.documents(), 8, zp::LongExample::skip);
  require(examples.size() == 2 && examples.examples() == 4 && examples.long_examples() == 1 &&
          examples.left_out() == 1 && examples.padding() > 0);
  require(zp::TokenSamples(files, 8, zp::LastSample::pad).size() == 5);

  write_tokens(out + "/pairs", {{1, 2, 10}, {5, 6, 11}});
  write_tokens(out + "/pairs.rejected", {{1, 2, 12}, {5, 6, 13, 14}});
  const auto both = zp::TokenFiles::of_preferences({out + "/pairs.bin"}, config.vocabulary);
  const std::vector<zp::Preference> preferences = both.preferences();
  require(preferences[1].chosen.size() == 3 && preferences[1].rejected.size() == 4);
  const zp::PackedSamples pairs(both, preferences, 8);

  const auto loss = []<class Ids>(auto& gpt, const zp::PackedBatch<Ids, Ids, Ids>& micro) {
    return gpt.loss(micro.x, micro.y, zp::documents(micro.ends, 1), {.accuracy = true});
  };
  const auto dpo = [](auto& gpt, auto& micro) {
    const auto reference =
        zp::as_reference(micro.x, [&] { return gpt.log_probabilities(micro.x, micro.y); });
    return zp::dpo_loss(gpt, micro.x, micro.y, micro.ends, zp::DpoOptions{.beta = 0.5F})
        .with("reference", zp::mean_loss(reference));
  };
  const zp::EngineOptions options{
      .lora = zp::LoraOptions{.targets = {"*.wte", "*.c_fc"}, .tying = zp::Tying::adapter},
      .max_skipped = 1,
      .keeps_reference = true,
      .awaits_weights = true};
  const zp::ExportOptions exporting{.source_folder = source, .overwrite = true};

  zp::launch<zp::Cpu>({.dp = 2}, {.threads = 1}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<zp::Zero<2>>, zp::Gpt<>>(rank, zp::AdamW{.lr = 0.01F},
                                                                      options, config);
    zp::load_model(engine, source);
    require(is_refused([&] { return engine.weights("transformer.wte.weight"); }));

    zp::DataLoader data(rank, examples, {.global_batch = 2, .collates_all = false});
    zp::DataLoader held_out(rank, examples, {.global_batch = 2});
    float before = 0;
    const auto on_start = [&] {
      engine.finish_loading();
      zp::take_reference(engine);
      zp::check_adapter_base(engine, exporting);
      zp::check_export_folder(engine, out + "/adapter", exporting);
      before = engine.evaluate(held_out.next(), loss).loss();
    };
    const zp::Trainer trainer(
        {.steps = 8,
         .save_to = out + "/tuned",
         .saving = {.description = {{"stage", "examples"}}},
         .progress = nullptr,
         .save_interval = 1h,
         .interim_interval = 0s,
         .on_start = on_start,
         .on_finish = [&] { zp::export_adapter(engine, out + "/adapter", exporting); }});
    const zp::TrainingResult result = trainer.fit(engine, data, held_out, loss);
    require(result.signal == 0 && result.validation->loss() < before &&
            result.validation->statistics().contains("accuracy"));

    // The tuned model becomes the reference, so at first it prefers neither answer.
    zp::take_reference(engine);
    const zp::PackedTokens mine = zp::DataLoader(rank, pairs, {.global_batch = 2}).next();
    const zp::Averages first = engine.evaluate(mine, dpo);
    require(std::abs(first.loss() - std::numbers::ln2_v<float>) < 1e-4F);
    zp::CheckpointSaver saver(rank, out + "/aligned", {.keep = 1});
    saver.save(engine, {}, zp::Save::interim);
    const std::string interim = saver.wait();
    for (int step = 0; step < 8; ++step) engine.step(mine, dpo);
    require(saver.last_good(engine) == interim);
    saver.confirm();
    const zp::Averages last = engine.evaluate(mine, dpo);
    require(last.loss() < 0.5F * first.loss() && last.statistics().at("rewards/accuracies") == 1 &&
            last.statistics().at("reference") == first.statistics().at("reference"));

    // Generation ends at the first token, once that is named as an end.
    std::vector<zp::Token> seen;
    const auto on_token = [&](zp::Index /*row*/, zp::Token token) { seen.push_back(token); };
    const auto made = zp::generate(engine, {{1, 2}}, {.max_new_tokens = 2, .on_token = on_token});
    require(seen.size() == 2 && made[0].tokens == seen);
    const zp::GenerationOptions ending{.max_new_tokens = 2, .other_end_ids = {seen[0]}};
    require(zp::generate(engine, {{1, 2}}, ending)[0].tokens.size() == 1);
  });
  require(zp::find_description(out + "/tuned").at("stage") == "examples");
  require(zp::read_adapter_config(out + "/adapter").tying == zp::Tying::adapter);
}
