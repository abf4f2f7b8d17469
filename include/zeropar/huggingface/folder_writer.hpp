#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/huggingface/export_owner.hpp"
#include "zeropar/io/checkpoint/lineage.hpp"
#include "zeropar/io/json_text.hpp"
#include "zeropar/io/safetensors_writer.hpp"

namespace zeropar {

/// The options of `export_model` and `export_adapter`.
struct ExportOptions {
  std::optional<DType> dtype{};  // default: that of the working weights
  /// The folder that the model came from, if any. The export takes its config.json and tokenizer
  /// from there.
  std::string source_folder{};
  /// The most tensor data in one file. A larger tensor gets a file to itself.
  Index max_file_bytes = 5'000'000'000;
  /// If set, only the parameters whose names start with this prefix, such as "student.", are
  /// exported. The prefix is removed from their names.
  std::string prefix{};
  /// If true, the export replaces any model in the folder. Otherwise it replaces only an earlier
  /// export of the same run.
  bool overwrite = false;
};

namespace detail {

template <Backend B>
Exporter exporter_of(ShardedModel<B>& model) {
  TrainingState<B>& training = StateAccess::of(model);
  Lineage& lineage = identified(training.lineage());
  const Index updates = training.read_step_state().applied_updates;
  if (updates == lineage.stored_updates) return {lineage, lineage.legs.back()};
  // No checkpoint has this state, so only this engine's next one follows from it.
  if (!lineage.owns_last_leg) begin_leg(lineage);
  return {lineage, {lineage.legs.back().id, lineage.legs.back().saves + 1}};
}

inline void require_free(const ExportTarget& target, const ExportOptions& options,
                         const Exporter* exporter) {
  const std::string obstacle = options.overwrite ? "" : target.obstacle(exporter);
  if (obstacle.empty()) return;
  throw FolderTaken(concat("zeropar: ", obstacle,
                           "; export to another folder, or replace it with --overwrite "
                           "(ExportOptions::overwrite)"));
}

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

inline std::string spare_folder_in(const std::string& folder) {
  return numbered_name(folder + "/rescued");
}

inline std::string rescue_message(const FolderTaken& taken, const std::string& spare) {
  return concat(taken.what(), ". This export has been written to ", spare, " instead");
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
               const ExportOptions& options, Exporter exporter)
      : update_(folder, contents.config_name),
        folder_(folder),
        options_(options),
        exporter_(std::move(exporter)),
        stem_(contents.stem) {
    require_free({folder, options.source_folder}, options, &exporter_);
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
    for (const std::string& name : files_to_carry(options.source_folder)) carry(name);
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
    const ExportTarget target(folder_, options_.source_folder);
    write_json(export_record_name, export_record(exporter_, update_.draft("")));
    try {
      require_free(target, options_, &exporter_);  // Writing may have taken long.
    } catch (const FolderTaken& taken) {
      const std::string spare = spare_folder_in(folder_);
      rename_path(update_.draft(""), spare);
      throw Error(rescue_message(taken, spare));
    }
    update_.commit([&](const std::string& name) { return target.is_stale(name, exporter_); });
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
  void carry(const std::string& name) const {
    const std::string from = concat(options_.source_folder, "/", name);
    if (!is_folder(from)) return copy_file(from, update_.draft(name));
    make_folder(update_.draft(name));
    for (const std::string& inner : names_in(from))
      copy_file(concat(from, "/", inner), update_.draft(concat(name, "/", inner)));
    flush_folder(update_.draft(name));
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
  std::string folder_;
  const ExportOptions& options_;
  Exporter exporter_;
  std::string stem_;
  std::vector<std::vector<TensorHeading>> files_;
  std::optional<SafetensorsWriter> writer_;
  std::size_t file_ = 0;    // being written
  std::size_t tensor_ = 0;  // the next of that file
};

/// Collective. `describe()` runs on rank 0, which alone touches the folder, and `gather(i)` gives
/// each of its `count` tensors in turn on all. If anything fails, every rank throws that error and
/// the folder's files are as they were. If the folder is another's, the export is first written to
/// a new folder within it, so that neither model is lost.
template <Backend B>
void write_folder(ShardedModel<B>& model, const std::string& folder, const ExportOptions& options,
                  const std::function<FolderContents()>& describe, std::size_t count,
                  const std::function<HostTensor<float>(std::size_t)>& gather) {
  Rank<B>& rank = model.rank();
  const Exporter exporter = exporter_of(model);
  std::optional<FolderWriter> writer;
  std::string refusal;
  const auto on_first_rank = [&](const auto& work) {
    rank.all_or_none("the export", [&] {
      if (rank.index() == 0) work();
    });
  };
  on_first_rank([&] {
    require_exportable(folder, options);
    try {
      writer.emplace(describe(), folder, options, exporter);
    } catch (const FolderTaken& taken) {
      const std::string spare = spare_folder_in(folder);
      refusal = rescue_message(taken, spare);
      writer.emplace(describe(), spare, options, exporter);
    }
  });
  for (std::size_t i = 0; i < count; ++i) {
    const HostTensor<float> values = gather(i);
    on_first_rank([&] { writer->add(values); });
  }
  on_first_rank([&] {
    writer->commit();
    writer.reset();  // so that the folder is tidy and unlocked when any rank returns
    if (!refusal.empty()) throw Error(refusal);
  });
}

}  // namespace detail

/// Throws if exporting this model to `folder` would replace anything but an earlier export of the
/// same run. Call it on all ranks before training, after loading any checkpoint.
template <Backend B>
void check_export_folder(ShardedModel<B>& model, const std::string& folder,
                         const ExportOptions& options = {}) {
  const detail::Exporter exporter = detail::exporter_of(model);
  model.rank().all_or_none("checking the export's folder", [&] {
    if (model.rank().index() != 0) return;
    detail::require_exportable(folder, options);
    detail::require_free({folder, options.source_folder}, options, &exporter);
  });
}

}  // namespace zeropar
