#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "zeropar/train/trainer/step_record.hpp"

namespace zeropar::detail {

/// Shows a run to people: plain lines, and on a terminal a bar with the latest figures below them.
class ProgressDisplay {
 public:
  /// The run does the steps after `steps.begin`. With no `out`, nothing is shown.
  ProgressDisplay(std::FILE* out, Range steps, std::optional<Index> steps_per_print)
      : out_(out), steps_(steps), steps_per_print_(steps_per_print) {
    const char* kind = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe): nothing sets it
    // Open MPI's mpirun gives its processes a terminal even when its own output goes to a file.
    const bool under_mpirun =
        std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    terminal_ = out != nullptr && isatty(fileno(out)) != 0 && !under_mpirun &&
                (kind == nullptr || std::string_view(kind) != "dumb");
  }
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { clear_bar(); }

  void add(const StepRecord& record) {
    for (Pace* pace : {&since_line_, &since_bar_}) pace->add(record);
    if (is_due(record)) print(figures(record, std::exchange(since_line_, {})));
    if (record.validation) print_validation(record.step, *record.validation);
    if (terminal_ && record.step < steps_.end && (!has_bar_ || since_bar_.seconds >= 0.1))
      draw_bar(record, std::exchange(since_bar_, {}));
  }

  void print_validation(Index step, const Averages& averages) {
    print(concat("validation at step ", step, "  loss ", fixed(averages.loss(), 4),
                 statistics(averages)));
  }

  void print(const std::string& line) {
    clear_bar();
    put(line + "\n");
  }

  /// For someone else to write to the terminal.
  void clear_bar() {
    if (std::exchange(has_bar_, false)) put("\r\033[K\033[A\033[K");
  }

 private:
  struct Pace {
    double steps = 0.0, items = 0.0, seconds = 0.0;

    void add(const StepRecord& record) {
      steps += 1.0;
      items += static_cast<double>(record.tokens.value_or(record.samples));
      seconds += record.seconds;
    }
  };

  bool is_due(const StepRecord& record) const {
    if (record.report.skipped() || record.step == steps_.end) return true;
    if (steps_per_print_) return record.step % *steps_per_print_ == 0;
    // Some twenty lines a run, and where there is no bar at least one every ten seconds.
    return record.step == steps_.begin + 1 || record.step % ceil_div(steps_.size(), 20) == 0 ||
           (!terminal_ && since_line_.seconds >= 10.0);
  }

  static std::string formatted(double value, std::chars_format format, int digits) {
    std::array<char, 320> text{};
    return {text.data(), std::to_chars(text.begin(), text.end(), value, format, digits).ptr};
  }
  static std::string fixed(double value, int digits) {
    return formatted(
        value, std::abs(value) < 1e9 ? std::chars_format::fixed : std::chars_format::scientific,
        digits);
  }

  static std::string duration(double seconds) {
    const Index s = std::llround(std::min(seconds, 1e15));
    if (s < 60) return concat(s, "s");
    if (s < 3600) return concat(s / 60, "m ", s % 60, "s");
    return concat(s / 3600, "h ", s / 60 % 60, "m");
  }

  static std::string statistics(const Averages& averages) {
    std::string text;
    for (const auto& [name, value] : averages.statistics())
      text += concat("  ", name, " ", formatted(value, std::chars_format::general, 4));
    return text;
  }

  static std::string values(const StepReport& report) {
    const bool scaled = report.loss_scale() != 1.0F;
    return concat("loss ", fixed(report.loss(), 4), "  lr ",
                  formatted(report.lr(), std::chars_format::general, 3), "  grad norm ",
                  fixed(report.grad_norm(), 3),
                  scaled ? concat("  loss scale ", double{report.loss_scale()}) : "",
                  report.skipped() ? "  (overflow: skipped)" : "", statistics(report.averages()));
  }

  std::string count(const StepRecord& record) const {
    return concat("step ", record.step, "/", steps_.end);
  }

  std::string timing(const StepRecord& record, const Pace& pace) const {
    const double left = pace.seconds / pace.steps * static_cast<double>(steps_.end - record.step);
    return concat(fixed(pace.items / pace.seconds, 0),
                  record.tokens ? " tokens/s  " : " samples/s  ", duration(left), " left");
  }

  std::string figures(const StepRecord& record, const Pace& pace) const {
    return concat(count(record), "  ", values(record.report), "  ", timing(record, pace));
  }

  /// Two lines, cut to the terminal's width, since one that wraps could not be erased.
  void draw_bar(const StepRecord& record, const Pace& pace) {
    winsize size{};
    const bool known = ioctl(fileno(out_), TIOCGWINSZ, &size) == 0 && size.ws_col > 1;
    const Index width = (known ? size.ws_col : 80) - 1;
    const std::string words = concat(" ", count(record), "  ", timing(record, pace));
    const Index cells = std::clamp<Index>(width - 50, 0, 40);
    const double done = static_cast<double>(record.step) / static_cast<double>(steps_.end);
    std::string bar(to_size(static_cast<Index>(done * static_cast<double>(cells))), '#');
    bar.resize(to_size(cells), '-');
    clear_bar();
    put(concat("[", bar, "]", words).substr(0, to_size(width)) + "\n" +
        values(record.report).substr(0, to_size(width)));
    has_bar_ = true;
  }

  /// Training is worth more than its display, so a failure here is ignored.
  void put(const std::string& text) const {
    if (out_ == nullptr) return;
    std::fputs(text.c_str(), out_);
    std::fflush(out_);
  }

  std::FILE* out_;
  Range steps_;
  std::optional<Index> steps_per_print_;
  bool terminal_;
  bool has_bar_ = false;
  Pace since_line_, since_bar_;
};

}  // namespace zeropar::detail
