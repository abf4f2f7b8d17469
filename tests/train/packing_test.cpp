#include <map>
#include <random>

#include "support/cpu.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/data/packed_samples.hpp"

namespace test::packing_test {

using namespace std::string_literals;

TEST_SUITE_BEGIN("train");

namespace {

using Numbers = std::vector<Index>;

std::string bytes(const Numbers& values, std::size_t width) {
  std::string all;
  for (const Index& value : values) all.append(reinterpret_cast<const char*>(&value), width);
  return all;
}

/// A Megatron pair whose ids count up from `first_id`. Every third token is masked.
std::string write_files(const TempFolder& folder, const std::string& name, const Numbers& lengths,
                        const Numbers& boundaries, Index first_id = 0) {
  Numbers offsets, ids;
  std::string mask;
  for (const Index length : lengths) {
    offsets.push_back(2 * std::ssize(ids));
    for (Index i = 0; i < length; ++i) ids.push_back(first_id + std::ssize(ids));
  }
  for (const Index id : ids) mask.push_back(id % 3 == 0 ? '\0' : '\1');
  folder.write(name + ".idx", "MMIDIDX\0\0"s + bytes({1}, 8) + bytes({8}, 1) +
                                  bytes({std::ssize(lengths), std::ssize(boundaries)}, 8) +
                                  bytes(lengths, 4) + bytes(offsets, 8) + bytes(boundaries, 8));
  folder.write(name + ".mask", mask);
  return folder.write(name + ".bin", bytes(ids, 2));
}

Numbers numbers(const Tokens& tokens) { return {tokens.begin(), tokens.end()}; }

}  // namespace

TEST_CASE("documents follow the index through several sequences, empty ones and files") {
  const TempFolder folder;
  const zp::TokenFiles files({write_files(folder, "a", {2, 3, 0, 4}, {0, 2, 3, 4}),
                              write_files(folder, "b", {1, 2}, {0, 1})},
                             100);
  CHECK(files.has_masked_examples());
  CHECK(files.documents() == std::vector<zp::Range>{{0, 5}, {5, 9}, {9, 10}, {10, 12}});

  const zp::TokenFiles bare({folder.write("bare.bin", bytes({1, 2, 3}, 2))}, 100);
  CHECK_FALSE(bare.has_masked_examples());
  check_mentions(error_of([&] { bare.documents(); }), {"bare.bin has no .idx", "stream"});
}

TEST_CASE("a row holds whole examples, with no label from a neighbour") {
  const TempFolder folder;
  const zp::TokenFiles files({write_files(folder, "a", {3, 6, 1, 4}, {0, 1, 2, 3, 4}, 10)}, 100);
  const zp::PackedSamples rows(files, files.documents(), 7);
  constexpr Index none = zp::ignored_label;
  REQUIRE(rows.size() == 2);
  CHECK(numbers(rows[0].x) == Numbers{10, 11, 13, 14, 15, 16, 17});
  CHECK(numbers(rows[0].y) == Numbers{11, none, 14, none, 16, 17, none});
  CHECK(numbers(rows[0].ends) == Numbers{0, 1, 0, 0, 0, 0, 1});
  CHECK(numbers(rows[1].x) == Numbers{20, 21, 22, 0, 0, 0, 0});
  CHECK(numbers(rows[1].y) == Numbers{none, 22, 23, none, none, none, none});
  CHECK(numbers(rows[1].ends) == Numbers{0, 0, 1, 0, 0, 0, 0});
  CHECK(rows.padding() == doctest::Approx(4.0 / 14));
  CHECK(rows.identity() != zp::PackedSamples(files, {{0, 3}, {3, 9}, {10, 13}}, 7).identity());

  check_mentions(error_of([&] { zp::PackedSamples(files, files.documents(), 3).size(); }),
                 {"2 of 4 examples", "a length of 6"});
  const zp::PackedSamples cut(files, files.documents(), 3, zp::LongExample::truncate);
  CHECK((cut.examples() == 3 && cut.long_examples() == 2));
  CHECK(numbers(cut[1].x) == Numbers{13, 14, 0});
  CHECK(zp::PackedSamples(files, files.documents(), 3, zp::LongExample::skip).examples() == 1);
}

TEST_CASE("an empty first sequence joins a document to the conversation before it") {
  const TempFolder folder;
  const zp::TokenFiles files({write_files(folder, "a", {2, 0, 3, 4, 0}, {0, 1, 3, 5}),
                              write_files(folder, "b", {0, 2}, {0, 2})},
                             100);
  CHECK(files.continuations() == std::vector{false, true, false, false});
}

TEST_CASE("a row holds whole pairs, and truncation leaves both texts a label") {
  const TempFolder folder;
  const std::string path = write_files(folder, "a", {3, 2, 6}, {0, 1, 2, 3}, 10);
  const auto open = [&] { return zp::TokenFiles::of_preferences({path}, 100); };
  check_mentions(error_of(open), {"holds no preferences", "a.rejected.bin"});
  write_files(folder, "a.rejected", {2, 3}, {0, 1, 2});
  check_mentions(error_of([&] { open().preferences(); }), {"3 chosen", "2 rejected"});
  write_files(folder, "a.rejected", {2, 3, 3}, {0, 1, 2, 3}, 40);

  const zp::TokenFiles files = open();
  const zp::PackedSamples rows(files, files.preferences(), 9);
  REQUIRE((rows.size() == 2 && rows.examples() == 3));
  CHECK(numbers(rows[0].x) == Numbers{10, 11, 40, 13, 42, 43, 0, 0, 0});
  CHECK(numbers(rows[0].ends) == Numbers{0, 1, 1, 1, 0, 1, 0, 0, 0});
  check_mentions(error_of([&] { zp::PackedSamples(files, files.preferences(), 8).size(); }),
                 {"1 of 3", "both texts", "a length of 9"});
  const zp::PackedSamples cut(files, files.preferences(), 7, zp::LongExample::truncate);
  CHECK(numbers(cut[1].x) == Numbers{15, 16, 17, 45, 46, 0, 0});
  // The only label of 14 and 15 would be the masked 15.
  const std::vector<zp::Preference> one_idle{{{4, 8}, {11, 13}}, {{0, 2}, {11, 13}}};
  const zp::PackedSamples fewer(files, one_idle, 4, zp::LongExample::truncate);
  CHECK((fewer.examples() == 1 && fewer.left_out() == 1));
}

TEST_CASE("best fit overfills no row, and pads chats of lognormal lengths by under 2%") {
  constexpr Index capacity = 2048;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::lognormal_distribution<double> length(5.5, 0.9);
  Numbers sizes(20000);
  for (Index& size : sizes) size = std::clamp<Index>(std::llround(length(random)), 1, capacity);
  const Numbers row_of = zp::detail::best_fit_rows(sizes, capacity);
  std::map<Index, Index> filled;
  for (std::size_t i = 0; i < sizes.size(); ++i) filled[row_of[i]] += sizes[i];
  CHECK(std::ranges::all_of(filled, [](const auto& row) { return row.second <= capacity; }));
  CHECK(filled.rbegin()->first + 1 == std::ssize(filled));
  const Index total = std::accumulate(sizes.begin(), sizes.end(), Index{0});
  CHECK(total > std::ssize(filled) * capacity * 98 / 100);
}

}  // namespace test::packing_test
