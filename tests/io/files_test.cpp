#include "support/checks.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/io/safetensors.hpp"

namespace test::files_test {

using namespace std::string_literals;

TEST_SUITE_BEGIN("io");

namespace {

std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string entry(const char* name, const char* dtype, const char* shape, Index begin, Index end) {
  return concat('"', name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape,
                R"(, "data_offsets": [)", begin, ", ", end, "]}");
}

/// 1.5 in fp32; 1 and -2 in bf16; 0.5 and 65504 in fp16; and a byte.
std::string valid_file() {
  return safetensors(
      concat(R"({"__metadata__": {"format": "pt"}, )", entry("scalar", "F32", "[]", 0, 4), ", ",
             entry("b", "BF16", "[2]", 4, 8), ", ", entry("h", "F16", "[1, 2]", 8, 12), ", ",
             entry("none", "F32", "[0]", 12, 12), ", ", entry("flags", "U8", "[1]", 12, 13), "}  "),
      "\0\0\xC0\x3F\x80\x3F\0\xC0\0\x38\xFF\x7B\1"s);
}

}  // namespace

TEST_CASE("safetensors gives any slice of any floating dtype as fp32") {
  const TempFolder folder;
  folder.write("model.safetensors", valid_file());
  const zp::Safetensors file(folder.path());
  const auto slice = [&](const char* name, Index first, Index count) {
    std::vector<float> values(zp::detail::to_size(count));
    file.read(name, first, count, values.data());
    return values;
  };
  CHECK(file.shape("scalar").dims() == 0);
  CHECK(slice("scalar", 0, 1) == std::vector{1.5F});
  CHECK(slice("b", 1, 1) == std::vector{-2.0F});
  CHECK(slice("h", 0, 2) == std::vector{0.5F, 65504.0F});
  check_mentions(error_of([&] { slice("b", 1, 2); }), {"b is [2]"});
  check_mentions(error_of([&] { slice("flags", 0, 1); }), {"flags", "U8"});
}

TEST_CASE("a safetensors file that is cut anywhere is refused by name") {
  const TempFolder folder;
  const std::string whole = valid_file();
  for (std::size_t kept = 0; kept < whole.size(); ++kept) {
    const std::string path = folder.write("cut.safetensors", whole.substr(0, kept));
    check_mentions(error_of([&] { zp::Safetensors(path).names(); }),
                   {path, kept == 0 ? "empty" : "truncated"});
  }
}

TEST_CASE("a damaged or foreign safetensors file is refused with the cause") {
  const TempFolder folder;
  const auto refusal = [&](const std::string& bytes) {
    const std::string path = folder.write("bad.safetensors", bytes);
    std::string message = error_of([&] { zp::Safetensors(path).names(); });
    check_mentions(message, {path});
    return message;
  };
  const auto with = [](const std::string& entries) {
    return safetensors("{" + entries + "}", "12345678");
  };
  check_mentions(refusal("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"});
  check_mentions(refusal("<!DOCTYPE html>"), {"not a safetensors file"});
  check_mentions(refusal(with(entry("a", "F32", "[3]", 0, 8))), {"a", "12 bytes apart"});
  check_mentions(refusal(with(entry("a", "F32", "[-2]", 0, 8))), {"shape"});
  check_mentions(refusal(with(entry("a", "F32", "[4294967296, 4294967296]", 0, 0))), {"shape"});
  check_mentions(refusal(with(entry("a", "F32", "[1]", 4, 8))), {"gap"});
  check_mentions(
      refusal(with(entry("a", "F32", "[2]", 0, 8) + "," + entry("b", "F32", "[1]", 4, 8))),
      {"overlap"});
}

TEST_CASE("an index must name files that are in its folder") {
  const TempFolder folder;
  const auto refusal = [&](const char* file) {
    folder.write("model.safetensors.index.json", concat(R"({"weight_map": {"a": ")", file, "\"}}"));
    return error_of([&] { zp::Safetensors(folder.path()).names(); });
  };
  check_mentions(error_of([&] { zp::Safetensors(folder.path()).names(); }),
                 {"model.safetensors", "No such file"});
  check_mentions(refusal("part-2.safetensors"), {"part-2.safetensors", "No such file"});
  check_mentions(refusal("../other.safetensors"), {"index.json", "same folder"});
}

}  // namespace test::files_test
