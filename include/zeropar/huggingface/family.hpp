#pragma once

#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/huggingface/layer_keys.hpp"
#include "zeropar/huggingface/rotary_keys.hpp"

namespace zeropar {

/// Replaces the first occurrence of `from` in a parameter's name with `to`. A `#` at the start of
/// `from` matches a number.
struct Renaming {
  std::string from, to;

  void apply(std::string& name) const {
    const bool numbered = from.starts_with('#');
    const std::string_view text = std::string_view(from).substr(numbered ? 1 : 0);
    const std::size_t at = name.find(text);
    if (at == std::string::npos) return;
    std::size_t first = at;
    while (numbered && first > 0 && std::isdigit(static_cast<unsigned char>(name[first - 1])) != 0)
      --first;
    if (!numbered || first < at) name.replace(first, at - first + text.size(), to);
  }
};

/// Maps a `Llama`'s parameter names to the tensor names in a folder. Parameters that map to the
/// same name are stacked by rows, in the order of their declaration.
struct Spelling {
  std::vector<Renaming> renamings{};  // applied in turn
  std::vector<std::string> others{};  // globs of tensors that belong to another model

  std::string operator()(std::string name) const {
    for (const Renaming& renaming : renamings) renaming.apply(name);
    return name;
  }
};

/// Describes a larger model, such as a multimodal one, that contains this family as its text model.
struct Container {
  std::string model_type{};  // empty if there is none
  /// The key under which config.json nests the text model's config.
  std::string config_key{};
  Spelling modules{};  // the names of the text model's modules in PEFT adapters
};

/// Describes one `model_type` of transformers that `Llama` can represent.
struct Family {
  std::string model_type;
  std::string architecture;
  /// The settings that all models of the family share, and the defaults of keys that a config.json
  /// omits.
  LlamaConfig defaults{};
  /// The family's own config keys, in addition to those that every family has, such as the sizes.
  std::vector<ConfigKey> keys{};
  /// The tensor names in the family's published folders, which exports also use.
  Spelling spelling{};
  std::vector<Spelling> other_spellings{};
  Container container{};
  /// True if `spelling` applies only to the files. The modules in transformers, and so adapters,
  /// then keep a `Llama`'s names.
  bool renames_only_files = false;
};

}  // namespace zeropar
