#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>

#include "support/llamas.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/zeropar.hpp"

namespace test::export_test {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

TEST_SUITE_BEGIN("models");

namespace {

std::string fixture(const std::string& name) { return ZEROPAR_FIXTURES "/" + name; }

/// A subfolder appears by its name alone.
Files files_in(const std::string& folder) {
  Files files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string& content = files[entry.path().filename()];
    if (!entry.is_regular_file()) continue;
    std::ifstream file(entry.path(), std::ios::binary);
    content.assign(std::istreambuf_iterator<char>(file), {});
  }
  return files;
}

std::string listing(const std::string& folder) {
  std::string names;
  for (const auto& file : files_in(folder)) {
    if (file.first != zp::detail::export_record_name)
      names += (names.empty() ? "" : " ") + file.first;
  }
  return names;
}

boost::json::object config_in(const std::string& folder) {
  return zp::detail::read_json_object(folder + "/config.json");
}

const zp::LlamaConfig small{
    .vocabulary = 9, .hidden = 8, .intermediate = 4, .layers = 1, .heads = 2};

/// Exports a new run from two ranks over whatever is there, and returns the error that both got, if
/// any.
std::string export_error(const std::string& folder, zp::ExportOptions options,
                         const zp::LlamaConfig& config = small, float final_gain = 1.0F) {
  options.overwrite = true;
  std::array<std::string, 2> errors;
  const auto body = [&](auto& rank, auto& engine) {
    Floats gains({config.hidden});
    gains[1] = final_gain;
    engine.assign("model.norm.weight", gains);
    errors.at(zp::detail::to_size(rank.index())) =
        error_of([&] { zp::export_model(engine, folder, options); });
    CHECK(engine.weights("model.norm.weight") == gains);  // the job goes on
  };
  with_engine<SplitLlama>({{.dp = 2}, 3}, {}, body, config);
  CHECK(errors[0] == errors[1]);
  return errors[0];
}

void export_to(const std::string& folder, const zp::ExportOptions& options = {},
               const zp::LlamaConfig& config = small) {
  const std::string error = export_error(folder, options, config);
  REQUIRE_MESSAGE(error.empty(), error);
}

void check_holds(const std::string& folder, const Named& weights, zp::DType dtype) {
  const zp::Safetensors stored(folder);
  CHECK(stored.names().size() == weights.size());
  for (const auto& entry : weights) {
    Floats expected = entry.second;
    zp::detail::visit_dtype(dtype, [&](auto type) {
      for (float& x : expected) x = zp::to_float(zp::from_float<decltype(type)>(x));
    });
    Floats values(stored.shape(entry.first));
    stored.read(entry.first, 0, values.size(), values.data());
    CHECK(stored.dtype(entry.first) == dtype);
    CHECK(same_bits(values, expected));
  }
}

}  // namespace

TEST_CASE("an export holds the trained weights, from any layout and in any dtype") {
  const LlamaJob job;
  for (const Layout& layout :
       {Layout{}, Layout{{.dp = 3, .tp = 2}, 3}, Layout{{.dp = 2, .pp = 2, .cp = 2}, 1, 2}}) {
    INFO(layout.name());
    const TempFolder folder;
    const auto body = [&](auto& rank, auto& engine) {
      const Named weights = train(rank, engine, job.batches, text_loss).final;
      for (const zp::DType dtype : {zp::DType::fp32, zp::DType::bf16, zp::DType::fp16}) {
        const std::string to = concat(folder.path(), "/new/", dtype);
        zp::export_model(engine, to, {.dtype = dtype, .max_file_bytes = 4000});
        check_holds(to, weights, dtype);
      }
    };
    with_engine<SplitLlama>(layout, {}, body, job.config);
  }
}

TEST_CASE("a model with no optimizer exports what it imported, with the source's config") {
  for (const char* name : {"llama_biased", "llama_tied", "llama_extended", "qwen2"}) {
    CAPTURE(name);
    const TempFolder folder;
    const zp::Safetensors source(fixture(name));
    const zp::DType dtype = source.dtype("model.norm.weight");
    zp::launch<zp::Cpu>({.tp = 2}, Layout{}.launch, [&](zp::Rank<zp::Cpu>& rank) {
      auto model = zp::parallelize_model<AnyLayout<>, SplitLlama>(
          rank, Layout{}.engine_options(), zp::read_llama_config(fixture(name)));
      zp::load_model(model, fixture(name));
      zp::export_model(model, folder.path(), {.dtype = dtype, .source_folder = fixture(name)});
      const Named weights = all_weights(model);
      check_holds(fixture(name), weights, dtype);
      check_holds(folder.path(), weights, dtype);
    });
    boost::json::object expected = config_in(fixture(name));
    expected["torch_dtype"] = boost::json::value(expected.at("dtype"));
    if (expected.contains("use_global_layer")) {
      expected["model_type"] = "zeropar_llama";
      expected["extends_model_type"] = "llama";
      expected.erase("architectures");
    }
    CHECK(config_in(folder.path()) == expected);
  }
}

TEST_CASE("an exported config reads back as the model's, whatever the source's said") {
  zp::LlamaConfig extended = LlamaJob{}.config;
  extended.rope_theta = 77.0;
  extended.rope_scaling = {zp::RotaryScaling::Kind::llama3, 8.0, 2.0, 3.0, 64.0};
  extended.padding_id = 3;
  zp::LlamaConfig qwen2 = small;
  qwen2.qkv_bias = true;
  qwen2.sliding_window = 6;
  zp::LlamaConfig mistral = small;
  mistral.sliding_window = 5;
  mistral.norm_epsilon = 1e-5F;
  const auto fields = [](const zp::LlamaConfig& c) {
    return std::tuple(c.vocabulary, c.hidden, c.intermediate, c.layers, c.heads, c.kv_heads,
                      c.head_size, c.max_positions, c.norm_epsilon, c.rope_theta, c.rope_scaling,
                      c.attention_bias, c.qkv_bias, c.mlp_bias, c.tied_head, c.init_deviation,
                      c.padding_id, c.attention_dropout, c.residual_dropout, c.learned_positions,
                      c.global_layer, c.sliding_window);
  };
  for (const zp::LlamaConfig& config : {small, extended, qwen2, mistral}) {
    for (const std::string& source :
         {std::string(), fixture("llama_tied"), fixture("llama_extended"), fixture("qwen2")}) {
      CAPTURE(source);
      const TempFolder folder;
      export_to(folder.path(), {.dtype = zp::DType::fp16, .source_folder = source}, config);
      CHECK((fields(zp::read_llama_config(folder.path())) == fields(config.resolved())));
      CHECK(config_in(folder.path()).at("dtype") == "float16");
    }
  }
  qwen2.mlp_bias = true;
  check_mentions(export_error(TempFolder().path(), {}, qwen2), {"qkv_bias", "mlp_bias"});
}

TEST_CASE("an export replaces the earlier weights and tokenizer, and keeps other files") {
  const TempFolder source;
  const TempFolder folder;
  export_to(source.path());
  source.write("blob", "words");
  fs::create_symlink("blob", source.path() + "/tokenizer.json");
  source.write("merges.txt", "");
  source.write("generation_config.json", "{}");
  folder.write("notes.txt", "mine");
  folder.write("tokenizer.model", "old");

  export_to(folder.path());
  CHECK(listing(folder.path()) == "config.json model.safetensors notes.txt tokenizer.model");
  export_to(folder.path(), {.max_file_bytes = 1500});
  CHECK(listing(folder.path()) ==
        "config.json model-00001-of-00002.safetensors model-00002-of-00002.safetensors "
        "model.safetensors.index.json notes.txt");
  const boost::json::value index =
      zp::detail::read_json_object(folder.path() + "/model.safetensors.index.json");
  CHECK(index.at("metadata").at("total_size") == 4 * ((2 * 72) + (4 * 64) + (3 * 32) + (3 * 8)));
  CHECK(index.at("weight_map").at("lm_head.weight") == "model-00002-of-00002.safetensors");
  export_to(folder.path(), {.source_folder = source.path()});
  CHECK(listing(folder.path()) ==
        "config.json generation_config.json merges.txt model.safetensors notes.txt "
        "tokenizer.json");
  CHECK(files_in(folder.path()).at("tokenizer.json") == "words");
}

TEST_CASE("an engine replaces its own export unasked, and writes beside any other") {
  const TempFolder folder;
  const auto export_twice = [&](auto&, auto& engine) {
    zp::check_export_folder(engine, folder.path());
    zp::export_model(engine, folder.path(), {.max_file_bytes = 1500});
    zp::export_model(engine, folder.path());
  };
  with_engine<SplitLlama>({{.dp = 2}, 3}, {}, export_twice, small);
  CHECK(listing(folder.path()) == "config.json model.safetensors");
  Files expected = files_in(folder.path());
  const auto intrude = [&](auto&, auto& engine) {
    check_mentions(error_of([&] { zp::check_export_folder(engine, folder.path()); }),
                   {"another run"});
    check_mentions(error_of([&] { zp::export_model(engine, folder.path()); }),
                   {"overwrite", "rescued.1"});
    check_holds(folder.path() + "/rescued.1", all_weights(engine), zp::DType::fp32);
  };
  with_engine<SplitLlama>({{.dp = 2}, 3, 1, {.seed = 1}}, {}, intrude, small);
  expected["rescued.1"];
  CHECK((files_in(folder.path()) == expected));
}

TEST_CASE("a failed export tells every rank why, and leaves the folder as it was") {
  const TempFolder folder;
  export_to(folder.path(), {.dtype = zp::DType::bf16, .max_file_bytes = 500});
  fs::create_directory(folder.path() + "/model.safetensors");
  const Files before = files_in(folder.path());

  SUBCASE("a value that overflows") {
    check_mentions(export_error(folder.path(), {.dtype = zp::DType::fp16}, small, -65520.0F),
                   {"model.norm.weight", "fp16", "-65520"});
    CHECK(export_error(TempFolder().path(), {.dtype = zp::DType::fp16}, small, 65519.0F).empty());
  }
  SUBCASE("a write that fails") {
    rlimit usual{};
    REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
    const rlimit tight{2000, usual.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &tight) == 0);
    const std::string error = export_error(folder.path(), {});
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    check_mentions(error, {"model.safetensors", "File too large"});
  }
  SUBCASE("a rename that fails after the old files have moved") {
    check_mentions(export_error(folder.path(), {}), {"model.safetensors", "Is a directory"});
  }
  SUBCASE("another export in progress") {
    const zp::detail::FolderUpdate other(folder.path(), "config.json");
    check_mentions(export_error(folder.path(), {}), {"another export", "rescued.1"});
    CHECK(fs::remove_all(folder.path() + "/rescued.1") == 4);
  }
  SUBCASE("the source under another name") {
    const TempFolder links;
    fs::create_directory_symlink(folder.path(), links.path() + "/alias");
    for (const std::string& to : {links.path() + "/alias/", folder.path() + "/absent/.."}) {
      check_mentions(export_error(to, {.source_folder = folder.path()}), {"overwrite the source"});
    }
  }
  CHECK((files_in(folder.path()) == before));
}

TEST_CASE("a folder can be checked before training, without a trace") {
  const TempFolder folder;
  const std::string file = folder.write("file", "x");
  const auto refusal = [](const std::string& to) {
    return error_of([&] { zp::check_model_export(small, to); });
  };
  CHECK(refusal(folder.path() + "/a/b").empty());
  check_mentions(refusal(file), {file, "Not a directory"});
  check_mentions(refusal(file + "/a"), {file, "Not a directory"});
  check_mentions(refusal(""), {"no name"});
  CHECK(listing(folder.path()) == "file");
}

TEST_CASE("a killed update loses no file, and never leaves the key beside a mixture") {
  const auto update = [](const std::string& folder, const std::string& content, int kill_at) {
    zp::detail::FolderUpdate next(folder, "key");
    for (const std::string& name : std::vector<std::string>{"key", "a", "z", "only-" + content}) {
      std::ofstream(next.draft(name)) << content;
    }
    next.commit([&](const std::string& name) {
      if (kill_at-- == 0) std::raise(SIGKILL);
      return name.starts_with("only-");
    });
  };
  for (int kill_at = 0; kill_at < 3; ++kill_at) {
    const TempFolder folder;
    update(folder.path(), "old", -1);
    for (int attempt = 0; attempt < 2; ++attempt) {
      const pid_t child = fork();
      REQUIRE(child >= 0);
      if (child == 0) {
        error_of([&] { update(folder.path(), "new", kill_at); });
        std::_Exit(0);
      }
      int status = 0;
      REQUIRE(waitpid(child, &status, 0) == child);
      REQUIRE(WIFSIGNALED(status));
      CHECK_FALSE(fs::exists(folder.path() + "/key"));
      int old_files = 0;
      for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
        std::string content;
        if (entry.is_regular_file()) std::ifstream(entry.path()) >> content;
        old_files += content == "old" ? 1 : 0;
      }
      CHECK(old_files == 4);
    }
    update(folder.path(), "new", -1);
    CHECK(listing(folder.path()) == "a key only-new z");
  }
}

}  // namespace test::export_test
