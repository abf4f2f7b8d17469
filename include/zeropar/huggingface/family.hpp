#pragma once

#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/huggingface/layer_keys.hpp"
#include "zeropar/huggingface/rotary_keys.hpp"

namespace zeropar {

/// Replaces the first `from` in a parameter's name. A `#` at its start stands for a number.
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

/// How a folder names a `Llama`'s parameters. Those that get one name are stacked by rows, in the
/// order of their declaration.
struct Spelling {
  std::vector<Renaming> renamings{};  // applied in turn
  std::vector<std::string> others{};  // globs of tensors that belong to another model

  std::string operator()(std::string name) const {
    for (const Renaming& renaming : renamings) renaming.apply(name);
    return name;
  }
};

/// A larger model, of which a family is the part that handles text.
struct Container {
  std::string model_type{};  // empty if there is none
  std::string config_key{};
  Spelling modules{};  // as PEFT knows them
};

/// One `model_type` of transformers that a `Llama` can be.
struct Family {
  std::string model_type;
  std::string architecture;
  /// What all its models have, and the values of keys that a config leaves out.
  LlamaConfig defaults{};
  /// Beyond the sizes and the others that every family has.
  std::vector<ConfigKey> keys{};
  /// Of its published folders, and of exports.
  Spelling spelling{};
  std::vector<Spelling> other_spellings{};
  Container container{};
  /// Whether transformers' modules, and so adapters, keep a `Llama`'s names despite `spelling`.
  bool renames_only_files = false;
};

}  // namespace zeropar
