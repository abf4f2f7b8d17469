#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/comm/rank.hpp"
#include "zeropar/core/glob.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/io/json_text.hpp"
#include "zeropar/io/safetensors_writer.hpp"
#include "zeropar/models/folder_update.hpp"

namespace zeropar {

/// For `export_model` and `export_adapter`.
struct ExportOptions {
  std::optional<DType> dtype{};  // default: that of the working weights
  /// The folder that the model came from, if any, for its config.json and tokenizer.
  std::string source_folder{};
  /// Of tensor data. A larger tensor gets a file to itself.
  Index max_file_bytes = 5'000'000'000;
  /// Only the parameters whose names start with this, such as "student.", and without it.
  std::string prefix{};
};

namespace detail {

/// It leaves nothing behind.
inline void require_exportable(const std::string& folder, const ExportOptions& options) {
  namespace fs = std::filesystem;
  require(!folder.empty(), "the folder to export to has no name");
  require(options.max_file_bytes > 0, "ExportOptions: max_file_bytes must be positive, not ",
          options.max_file_bytes);

  std::error_code error;
  fs::path nearest = fs::weakly_canonical(fs::absolute(folder), error);
  if (error) fail_to("export to", folder, error.value());
  require(!fs::equivalent(nearest, options.source_folder, error), "exporting to ", folder,
          " would overwrite the source model in ", options.source_folder,
          "; choose another folder");
  while (!path_exists(nearest) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  std::string probe = nearest / ".zeropar-XXXXXX";  // permission bits do not tell all
  if (::mkdtemp(probe.data()) == nullptr) fail_to("export to", folder);
  ::rmdir(probe.c_str());
}

inline bool is_weight_file(const std::string& stem, const std::string& name) {
  return matches_any(
      {stem + ".safetensors", stem + ".safetensors.index.json", stem + "-*-of-*.safetensors"},
      name);
}

inline bool is_tokenizer_file(const std::string& name) {
  return matches_any(
      {"tokenizer.json", "tokenizer.model", "tokenizer.model.v*", "tokenizer_config.json",
       "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
       "tekken.json", "chat_template.jinja", "chat_template.json"},
      name);
}

struct FolderContents {
  std::string config_name;
  boost::json::object config;
  std::string stem;  // of the files of tensors
  std::vector<TensorHeading> tensors;
};

/// Writes a folder from tensors that arrive one by one, in the order of their headings.
class FolderWriter {
 public:
  FolderWriter(const FolderContents& contents, const std::string& folder,
               const ExportOptions& options)
      : update_(folder, contents.config_name), stem_(contents.stem) {
    Index filled = 0;
    for (const TensorHeading& tensor : contents.tensors) {
      if (files_.empty() || tensor.bytes() > options.max_file_bytes - filled) {
        files_.emplace_back();
        filled = 0;
      }
      files_.back().push_back(tensor);
      filled += tensor.bytes();
    }
    write_json(contents.config_name, contents.config);
    if (files_.size() > 1) write_index();
    if (!options.source_folder.empty()) carry_from(options.source_folder);
  }

  void add(const HostTensor<float>& values) {
    const std::vector<TensorHeading>& tensors = files_[file_];
    if (tensor_ == 0) writer_.emplace(update_.draft(file_name(file_)), tensors);
    const TensorHeading& tensor = tensors[tensor_];
    visit_dtype(tensor.dtype, [&](auto type) { append_as<decltype(type)>(tensor.name, values); });
    if (++tensor_ < tensors.size()) return;
    writer_->finish();
    tensor_ = 0;
    ++file_;
  }

  void commit() {
    // The files of two tokenizers would load as one.
    update_.commit([&](const std::string& name) {
      return is_weight_file(stem_, name) || (has_tokenizer_ && is_tokenizer_file(name));
    });
  }

 private:
  std::string file_name(std::size_t file) const {
    if (files_.size() == 1) return stem_ + ".safetensors";
    const auto padded = [](std::size_t number) {
      const std::string digits = concat(number);
      return std::string(5 - std::min<std::size_t>(5, digits.size()), '0') + digits;
    };
    return concat(stem_, "-", padded(file + 1), "-of-", padded(files_.size()), ".safetensors");
  }

  void write_json(const std::string& name, const boost::json::object& object) const {
    OutputFile file(update_.draft(name));
    file.append(json_lines(object) + "\n");
    file.finish();
  }

  void write_index() const {
    boost::json::object homes;
    Index total = 0;
    for (std::size_t file = 0; file < files_.size(); ++file) {
      for (const TensorHeading& tensor : files_[file]) {
        homes[tensor.name] = file_name(file);
        total += tensor.bytes();
      }
    }
    write_json(stem_ + ".safetensors.index.json",
               {{"metadata", boost::json::object{{"total_size", total}}}, {"weight_map", homes}});
  }

  /// By content, because a folder in the Hugging Face cache holds relative links.
  void carry_from(const std::string& source) {
    for (const std::string& name : names_in(source)) {
      if (!is_tokenizer_file(name) && name != "generation_config.json") continue;
      has_tokenizer_ = has_tokenizer_ || is_tokenizer_file(name);
      copy_file(concat(source, "/", name), update_.draft(name));
    }
  }

  template <class T>
  void append_as(const std::string& name, const HostTensor<float>& values) {
    std::vector<T> stored(to_size(std::min(piece, values.size())));
    for (Index done = 0; done < values.size(); done += piece) {
      const Index count = std::min(piece, values.size() - done);
      for (Index i = 0; i < count; ++i) {
        const float value = values[done + i];
        stored[to_size(i)] = from_float<T>(value);
        if (!std::isinf(to_float(stored[to_size(i)])) || std::isinf(value)) continue;
        fail("cannot export ", name, " in ", dtype_of<T>, ", which its value ", value,
             " overflows; export in ", dtype_of<T> == DType::fp16 ? "bf16 or fp32" : "fp32");
      }
      writer_->append(stored.data(), count * bytes_of<T>);
    }
  }

  static constexpr Index piece = Index{1} << 20;

  FolderUpdate update_;
  std::string stem_;
  std::vector<std::vector<TensorHeading>> files_;
  std::optional<SafetensorsWriter> writer_;
  std::size_t file_ = 0;    // being written
  std::size_t tensor_ = 0;  // the next of that file
  bool has_tokenizer_ = false;
};

/// Collective. `describe()` runs on rank 0, which alone touches the folder, and `gather(i)` gives
/// each of its `count` tensors in turn on all. If anything fails, every rank throws that error and
/// the folder's files are as they were.
template <Backend B>
void write_folder(Rank<B>& rank, const std::string& folder, const ExportOptions& options,
                  const std::function<FolderContents()>& describe, std::size_t count,
                  const std::function<HostTensor<float>(std::size_t)>& gather) {
  std::optional<FolderWriter> writer;
  const auto on_first_rank = [&](const auto& work) {
    rank.all_or_none("the export", [&] {
      if (rank.index() == 0) work();
    });
  };
  on_first_rank([&] {
    require_exportable(folder, options);
    writer.emplace(describe(), folder, options);
  });
  for (std::size_t i = 0; i < count; ++i) {
    const HostTensor<float> values = gather(i);
    on_first_rank([&] { writer->add(values); });
  }
  on_first_rank([&] {
    writer->commit();
    writer.reset();  // so that the folder is tidy and unlocked when any rank returns
  });
}

}  // namespace detail

}  // namespace zeropar
