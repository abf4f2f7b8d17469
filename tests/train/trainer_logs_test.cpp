#include <fcntl.h>
#include <sys/ioctl.h>

#include <sstream>

#include "support/fitting.hpp"
#include "support/temp_folder.hpp"

namespace test::trainer_logs_test {

TEST_SUITE_BEGIN("train");

namespace {

std::string content_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

/// Bit by bit, and masked as TFRecord does.
std::uint32_t masked_crc32c(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78U : 0);
  }
  return std::rotr(~crc, 15) + 0xA282EAD8U;
}

template <class T>
T number_at(std::string_view bytes, std::size_t at) {
  REQUIRE(at + sizeof(T) <= bytes.size());
  T value;
  std::memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

/// The rows of a terminal after it has shown `output`.
std::vector<std::string> screen_after(std::string_view output) {
  std::vector<std::string> rows(1);
  for (std::size_t row = 0; !output.empty();) {
    const bool escape = output.starts_with("\033[");
    if (output.starts_with("\033[K")) rows[row].clear();  // always from the first column
    if (output.starts_with("\033[A")) --row;
    if (output[0] == '\n' && ++row == rows.size()) rows.emplace_back();
    if (output[0] >= ' ') rows[row] += output[0];
    output.remove_prefix(escape ? 3 : 1);
  }
  std::erase(rows, "");
  return rows;
}

}  // namespace

TEST_CASE("metrics are one line of JSON a step, exact, and continue across a resume") {
  const TempFolder folder;
  const std::string path = folder.path() + "/metrics.jsonl", saves = folder.path() + "/saves";
  Fitting fitting{{.steps = 4, .save_to = saves, .save_every = {2}, .metrics = path}, {{.dp = 2}}};
  fitting.held_out = regression_samples(3, 20);
  fitting.data[zp::detail::to_size(zp::SampleOrder(10, 4, {}, 1).sample_at(0))].x[0] = NAN;
  const Fitted first = fit(fitting);
  std::ofstream(path, std::ios::app) << R"({"step": 5, "lo)";
  fitting.options.resume_from = saves + "/000001-step-2";
  fit(fitting);

  const std::vector<std::string> lines = lines_of(content_of(path));
  REQUIRE(lines.size() == 4);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    CAPTURE(lines[i]);
    const boost::json::object line = zp::detail::parse_json_object(lines[i], path);
    CHECK(line.at("step") == i + 1);
    CHECK(line.at("epoch") == 1 + (i / 3));
    CHECK(line.at("samples") == (i == 2 ? 2 : 4));
    CHECK(line.at("skipped") == std::isnan(first.losses[i]));
    CHECK(line.at("loss").is_null() == std::isnan(first.losses[i]));
    if (!std::isnan(first.losses[i])) CHECK(line.at("loss").to_number<float>() == first.losses[i]);
    CHECK(line.at("statistics").as_object().contains("a \"mean\""));
    CHECK(line.contains("eval_loss") == (i == 3));
    if (i == 3) CHECK(line.at("eval_loss").to_number<float>() == first.result.validation->loss());
  }
  CHECK(std::isnan(first.losses[0]));
}

TEST_CASE("an event file is checksummed records, with each step's scalars") {
  const TempFolder folder;
  const Fitted fitted = fit({{.steps = 130, .tensorboard = folder.path()}, {{.dp = 2}}});
  const std::vector files(std::filesystem::directory_iterator(folder.path()), {});
  REQUIRE(files.size() == 1);
  const std::string bytes = content_of(files[0].path());
  std::vector<std::string> events;
  for (std::size_t at = 0; at < bytes.size(); at += 16 + events.back().size()) {
    events.push_back(bytes.substr(at + 12, number_at<std::uint64_t>(bytes, at)));
    CHECK(number_at<std::uint32_t>(bytes, at + 8) == masked_crc32c(bytes.substr(at, 8)));
    CHECK(number_at<std::uint32_t>(bytes, at + 12 + events.back().size()) ==
          masked_crc32c(events.back()));
  }
  REQUIRE(events.size() == 132);
  CHECK(events[0].ends_with("\x1a\rbrain.Event:2"));
  CHECK(events.back().substr(9, 4) == "\x10\x82\x01\x2a");  // step 130, then a summary
  const std::string tag = "\n\ntrain/loss\x15";
  CHECK(number_at<float>(events.back(), events.back().find(tag) + tag.size()) ==
        fitted.losses.back());
}

TEST_CASE("progress is plain lines in a file, and from one rank") {
  const TempFolder folder;
  const std::string path = folder.path() + "/log";
  std::FILE* file = std::fopen(path.c_str(), "w");
  Fitting fitting{
      {.steps = 5, .progress = file, .steps_per_print = 2}, {{.dp = 2}}, {.global_batch = 2}};
  fitting.layout.options.loss_scale = zp::fixed_loss_scale(8.0F);
  fitting.data[0].x[0] = INFINITY;
  fitting.held_out = regression_samples(3, 20);
  fit(fitting);
  std::fclose(file);
  const std::vector<std::string> lines = lines_of(content_of(path));
  REQUIRE(lines.size() == 5);
  check_mentions(lines[0], {"step 1/5", "overflow"});
  check_mentions(lines[1], {"step 2/5  loss ", "lr 0.01", "grad norm ", "loss scale 8",
                            "a \"mean\" ", "samples/s", "s left"});
  check_mentions(lines[2] + lines[3] + lines[4], {"step 4/5", "step 5/5", "validation at step 5"});
  CHECK(content_of(path).find_first_of("\r\033") == std::string::npos);
}

TEST_CASE(
    "on a terminal a bar that fits its width stands below the lines, and is gone at the end") {
  unsetenv("TERM");
  const zp::detail::Descriptor screen(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK));
  REQUIRE((screen.value >= 0 && grantpt(screen.value) == 0 && unlockpt(screen.value) == 0));
  const winsize size{24, 61, 0, 0};
  REQUIRE(ioctl(screen.value, TIOCSWINSZ, &size) == 0);
  std::FILE* terminal = fdopen(open(ptsname(screen.value), O_WRONLY | O_NOCTTY), "w");
  REQUIRE(terminal != nullptr);
  fit({{.steps = 4, .progress = terminal, .steps_per_print = 2}});
  std::fclose(terminal);
  std::string output;
  for (char byte = 0; read(screen.value, &byte, 1) == 1;) output += byte;

  const auto midway = screen_after(output.substr(0, output.rfind("\r\033[K\033[A")));
  REQUIRE(midway.size() == 3);
  CHECK(midway[0].starts_with("step 2/4  loss"));
  CHECK(midway[1].starts_with("[#####"));
  check_mentions(midway[1], {"-] step ", "left"});
  CHECK(midway[2].starts_with("loss "));
  CHECK(std::max(midway[1].size(), midway[2].size()) <= 60);
  const auto at_the_end = screen_after(output);
  REQUIRE(at_the_end.size() == 2);
  CHECK(at_the_end[1].starts_with("step 4/4  loss"));
}

}  // namespace test::trainer_logs_test
