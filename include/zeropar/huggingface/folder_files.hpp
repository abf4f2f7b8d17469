#pragma once

// What the files in a Hugging Face folder are for, by their names.

#include <filesystem>
#include <string>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/huggingface/folder_update.hpp"

namespace zeropar::detail {

/// A config or weights that transformers or PEFT would load.
inline bool is_model_file(const std::string& name) {
  return matches_any(
      {"config.json", "adapter_config.json", "model.safetensors*", "model-*-of-*.safetensors",
       "adapter_model.*", "adapter_model-*", "consolidated*.safetensors", "pytorch_model*.bin*",
       "tf_model*.h5*", "flax_model*.msgpack*"},
      name);
}

/// The names that transformers looks for unasked, and those of the common vocabularies.
inline bool is_tokenizer_file(const std::string& name) {
  return matches_any({"tokenizer*", "*.model", "*.spm", "*.tiktoken", "special_tokens_map.json",
                      "added_tokens.json", "vocab.*", "merges.txt", "bpe.codes", "tekken.json",
                      "chat_template.*", chat_templates_folder},
                     name);
}

/// What an export copies from its source folder. Each class of tokenizer has file names of its own,
/// so this is everything that could belong to one: all but weights, data, and what describes the
/// source model or its training.
inline std::vector<std::string> files_to_carry(const std::string& source) {
  if (source.empty()) return {};
  constexpr std::uintmax_t largest = 64 << 20;
  const std::vector<std::string> others{".*",
                                        "*.safetensors*",
                                        "*.bin",
                                        "*.pt",
                                        "*.pth",
                                        "*.ckpt",
                                        "*.gguf",
                                        "*.h5",
                                        "*.msgpack",
                                        "*.onnx*",
                                        "*.ot",
                                        "*.tflite",
                                        "*.npy",
                                        "*.npz",
                                        "*.idx",
                                        "*.mask",
                                        "*.jsonl*",
                                        "*.csv",
                                        "*.log",
                                        "*.parquet",
                                        "*.md",
                                        "*.pdf",
                                        "*.png",
                                        "*.jpg",
                                        "events.out.*",
                                        "modeling_*",
                                        "configuration_*",
                                        "trainer_state.json",
                                        "*_results.json"};
  std::vector<std::string> names = names_in(source);
  bool has_tokenizer = false;
  for (const std::string& name : names) has_tokenizer = has_tokenizer || is_tokenizer_file(name);
  std::erase_if(names, [&](const std::string& name) {
    const std::string path = concat(source, "/", name);
    if (is_folder(path)) return name != chat_templates_folder;
    if (is_model_file(name) || matches_any(others, name)) return true;
    if (is_tokenizer_file(name) || name == "generation_config.json") return false;
    std::error_code no_file;
    const bool of_training = matches_any({"train*", "val*", "test*", "eval*", "*args*"}, name);
    return !has_tokenizer || of_training || name.find('.') == std::string::npos ||
           std::filesystem::file_size(path, no_file) > largest;
  });
  return names;
}

}  // namespace zeropar::detail
