#pragma once

#include <boost/json/serialize.hpp>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/io/tensorboard.hpp"
#include "zeropar/train/trainer/step_record.hpp"

namespace zeropar::detail {

/// One line of JSON for each step.
class MetricsFile {
 public:
  /// A run that has done steps keeps the lines of those, unless the file's `identity` is not the
  /// one that it `expects`. A file that would lose any line is renamed first.
  MetricsFile(std::string path, Index steps_done, const std::string& expects)
      : path_(std::move(path)) {
    std::error_code absent;
    if (std::filesystem::is_regular_file(path_, absent) &&
        !std::filesystem::equivalent(path_, "/dev/stdout", absent))
      keep_own_lines(steps_done, expects);
    file_.open(path_, std::ios::app);
    if (!file_) fail_to("write the metrics file", path_);
  }

  /// Of the first line, whose time no other run repeats. Empty until there is one.
  const std::string& identity() const { return identity_; }

  void add(const StepRecord& record) {
    const StepReport& report = record.report;
    std::string line = concat(line_start, record.step);
    const auto member = [&](const char* key, const std::string& json) {
      if (json != "{}") line += concat(", \"", key, "\": ", json);
    };
    member("loss", number(report.loss()));
    member("grad_norm", number(report.grad_norm()));
    member("lr", number(report.lr()));
    member("loss_scale", number(double{report.loss_scale()}));
    member("skipped", report.skipped() ? "true" : "false");
    member(record.tokens ? "tokens" : "samples", concat(record.tokens.value_or(record.samples)));
    member("step_ms", number(record.seconds * 1e3));
    member("epoch", concat(record.epoch));
    member("statistics", object(report.averages()));
    if (record.validation) {
      member("eval_loss", number(record.validation->loss()));
      member("eval_statistics", object(*record.validation));
    }
    line += '}';
    if (identity_.empty()) identity_ = concat(hash_name(line));
    if (!(file_ << line << '\n' << std::flush)) fail_to("write the metrics file", path_);
  }

 private:
  static constexpr std::string_view line_start = R"({"step": )";

  /// The shortest text that reads back as the same value. JSON has no NaN or infinity.
  template <class Number>
  static std::string number(Number value) {
    return std::isfinite(value) ? concat(value) : "null";
  }

  static std::string object(const Averages& averages) {
    std::string members;
    for (const auto& [name, value] : averages.statistics()) {
      members +=
          concat(members.empty() ? "" : ", ",
                 boost::json::serialize(boost::json::string_view(name)), ": ", number(value));
    }
    return concat("{", members, "}");
  }

  /// The run that was cut short may have gone on past its checkpoint, or stopped within a line.
  void keep_own_lines(Index steps_done, const std::string& expects) {
    std::ifstream file(path_);
    std::uintmax_t kept = 0;
    bool loses_lines = false;
    for (std::string line; std::getline(file, line);) {
      if (kept > 0 && file.eof()) break;
      const std::string hash = concat(hash_name(line));
      loses_lines = !line.starts_with(line_start) || file.eof() ||
                    std::strtoll(line.c_str() + line_start.size(), nullptr, 10) > steps_done ||
                    (kept == 0 && !expects.empty() && hash != expects);
      if (loses_lines) break;
      if (kept == 0) identity_ = hash;
      kept += line.size() + 1;
    }
    const std::string earlier = loses_lines || !file.is_open() ? set_aside(path_) : "";
    if (kept == 0) return;
    if (!earlier.empty()) copy_file(earlier, path_);
    std::error_code error;
    std::filesystem::resize_file(path_, kept, error);
    if (error) fail_to("write the metrics file", path_, error.value());
  }

  std::string path_, identity_;
  std::ofstream file_;
};

inline std::vector<EventFile::Scalar> tensorboard_scalars(const StepRecord& record) {
  const StepReport& report = record.report;
  const double pace = static_cast<double>(record.tokens.value_or(record.samples)) / record.seconds;
  std::vector<EventFile::Scalar> scalars{
      {"train/loss", report.loss()},
      {"train/grad_norm", report.grad_norm()},
      {"train/lr", report.lr()},
      {"train/loss_scale", report.loss_scale()},
      {"train/skipped", report.skipped() ? 1.0F : 0.0F},
      {record.tokens ? "train/tokens_per_second" : "train/samples_per_second",
       static_cast<float>(pace)}};
  const auto add_statistics = [&](const char* prefix, const Averages& averages) {
    for (const auto& [name, value] : averages.statistics())
      scalars.emplace_back(prefix + name, value);
  };
  add_statistics("train/statistics/", report.averages());
  if (record.validation) {
    scalars.emplace_back("eval/loss", record.validation->loss());
    add_statistics("eval/statistics/", *record.validation);
  }
  return scalars;
}

}  // namespace zeropar::detail
