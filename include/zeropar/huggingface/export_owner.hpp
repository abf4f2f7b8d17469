#pragma once

// Whose files an export would replace. Each export leaves a record of its run and its files.

#include <sys/stat.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "zeropar/huggingface/folder_files.hpp"
#include "zeropar/io/checkpoint/history.hpp"
#include "zeropar/io/json.hpp"

namespace zeropar::detail {

inline constexpr const char* export_record_name = ".zeropar-export.json";

/// The model that is being exported.
struct Exporter {
  Lineage lineage;
  Leg leg;  // Any state that follows this comes from the exported one.
};

/// It changes when the file is written again, and not when it is renamed.
inline std::string file_stamp(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || S_ISDIR(status.st_mode)) return "a folder";
  return concat(status.st_size, " bytes at ", status.st_mtim.tv_sec, " s ", status.st_mtim.tv_nsec,
                " ns");
}

/// For the finished files in `drafts`.
inline boost::json::object export_record(const Exporter& by, const std::string& drafts) {
  boost::json::object files;
  for (const std::string& name : names_in(drafts))
    files[name] = file_stamp(concat(drafts, "/", name));
  return {{"run", by.lineage.legs.front().id},
          {"engine", by.lineage.engine},
          {"leg", by.leg.id},
          {"saves", by.leg.saves},
          {"files", files}};
}

/// What a folder holds before an export from `source_folder` goes there.
class ExportTarget {
 public:
  ExportTarget(const std::string& folder, const std::string& source_folder)
      : folder_(folder), carried_(files_to_carry(source_folder)) {
    if (is_folder(folder)) names_ = names_in(folder);
    try {
      read_record();
    } catch (const Error&) {
      unchanged_.clear();  // With no record, none of the files is known to be an export's.
    }
  }

  /// Why an export must not go here unasked, or nothing. With no `exporter`, any earlier export may
  /// yet prove to be of the same run.
  std::string obstacle(const Exporter* exporter) const {
    const bool own = exporter == nullptr || is_earlier_state_of(*exporter);
    for (const std::string& name : names_) {
      const bool known = unchanged_.contains(name);
      if (known ? own : !is_in_the_way(name)) continue;
      if (!known) return concat(folder_, " holds ", name, ", which this run has not written");
      return concat(folder_, " holds the export of ",
                    run_ == exporter->lineage.legs.front().id
                        ? "a later step or another branch of this run"
                        : "another run");
    }
    return {};
  }

  /// Whether the file must not stay beside the new export.
  bool is_stale(const std::string& name, const Exporter& exporter) const {
    if (unchanged_.contains(name) || is_in_the_way(name)) return true;
    const bool goes_with_a_model = is_tokenizer_file(name) || name == "generation_config.json";
    return goes_with_a_model && !obstacle(&exporter).empty();
  }

 private:
  void read_record() {
    const std::string path = concat(folder_, "/", export_record_name);
    const boost::json::object object = read_json_object(path);
    const JsonView json(object, path);
    constexpr Range counts{0, Index{1} << 62};
    run_ = json.text("run");
    engine_ = json.text("engine");
    leg_ = {json.text("leg"), json.integer("saves", counts)};
    const JsonView files = json.child("files");
    for (const std::string& name : names_) {
      if (files.text(name, "") == file_stamp(concat(folder_, "/", name))) unchanged_.insert(name);
    }
  }

  bool is_earlier_state_of(const Exporter& now) const {
    return engine_ == now.lineage.engine || now.lineage.follows(leg_);
  }

  /// The files of two models, or of two tokenizers, would load as one.
  bool is_in_the_way(const std::string& name) const {
    return is_model_file(name) || name.starts_with(FolderUpdate::set_aside) ||
           std::count(carried_.begin(), carried_.end(), name) > 0 ||
           (is_tokenizer_file(name) &&
            std::any_of(carried_.begin(), carried_.end(), is_tokenizer_file));
  }

  std::string folder_;
  std::vector<std::string> carried_, names_;
  std::set<std::string> unchanged_;  // since the export that the record describes
  std::string run_, engine_;
  Leg leg_;
};

}  // namespace zeropar::detail
