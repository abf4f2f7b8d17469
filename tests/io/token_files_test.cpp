#include "zeropar/io/token_files.hpp"

#include <sys/resource.h>

#include <numeric>
#include <set>

#include "support/checks.hpp"
#include "support/temp_folder.hpp"

namespace test::token_files_test {

using namespace std::string_literals;
namespace fs = std::filesystem;

TEST_SUITE_BEGIN("io");

namespace {

using Ids = std::vector<Index>;

std::string bytes(const Ids& values, std::size_t width) {
  std::string all;
  for (const Index& value : values) all.append(reinterpret_cast<const char*>(&value), width);
  return all;
}

std::string llmc(const Ids& ids, bool wide) {
  std::string header = bytes({wide ? 20240801 : 20240520, wide ? 7 : 1, std::ssize(ids)}, 4);
  header.resize(1024);
  return header + bytes(ids, wide ? 4 : 2);
}

constexpr std::array<std::size_t, 9> width_of_code{0, 1, 1, 2, 4, 8, 8, 4, 2};

/// Two documents, the first of one token.
std::string megatron_index(Index count, Index code) {
  const auto width = static_cast<Index>(width_of_code.at(zp::detail::to_size(code)));
  return "MMIDIDX\0\0"s + bytes({1}, 8) + bytes({code}, 1) + bytes({2, 3}, 8) +
         bytes({1, count - 1}, 4) + bytes({0, width}, 8) + bytes({0, 1, 2}, 8);
}

/// The path of the pair, without an extension.
std::string megatron(const TempFolder& folder, const Ids& ids, Index code) {
  const std::string name = concat("pair", code);
  folder.write(name + ".idx", megatron_index(std::ssize(ids), code));
  folder.write(name + ".bin", bytes(ids, width_of_code.at(zp::detail::to_size(code))));
  return folder.path() + "/" + name;
}

Ids all_of(const zp::TokenFiles& files) {
  std::vector<zp::Token> tokens(zp::detail::to_size(files.size()));
  files.read(0, files.size(), tokens.data());
  return {tokens.begin(), tokens.end()};
}

Ids labels_of(const zp::TokenFiles& files, Index first = 0) {
  std::vector<zp::Token> labels(zp::detail::to_size(files.size() - first));
  files.read_labels(first, std::ssize(labels), labels.data());
  return {labels.begin(), labels.end()};
}

Ids ids_in(const std::vector<std::string>& paths) { return all_of({paths, 1 << 20}); }

std::string refusal(const std::string& path, Index vocabulary = 65536) {
  std::string message = error_of([&] { zp::TokenFiles({path}, vocabulary).size(); });
  check_mentions(message, {path});
  return message;
}

std::string patched(std::string file, std::size_t offset, Index value, std::size_t width) {
  return file.replace(offset, width, bytes({value}, width));
}

std::uint64_t fingerprint(const std::vector<std::string>& paths) {
  return zp::TokenFiles(paths, 65536).fingerprint();
}

}  // namespace

TEST_CASE("files of every format join into one run of tokens") {
  const TempFolder folder;
  CHECK(ids_in({folder.write("a.txt", "\xEF\xBB\xBFh\xC3\xA9"),
                folder.write("b.bin", bytes({1, 65535}, 2)),
                folder.write("c.bin", llmc({2, 65535}, false)),
                folder.write("d.bin", llmc({128255}, true)), megatron(folder, {3, 70000}, 4),
                folder.write("e", "!")}) ==
        Ids{104, 195, 169, 1, 65535, 2, 65535, 128255, 3, 70000, 33});
}

TEST_CASE("a Megatron pair is read in every integer dtype, by any of its names") {
  const TempFolder folder;
  for (const auto& [code, largest] : std::map<Index, Index>{
           {1, 255}, {2, 127}, {3, 32767}, {4, 1000000}, {5, 1000000}, {8, 65535}}) {
    Ids ids(10000, largest);  // several blocks
    for (std::size_t i = 1; i < ids.size(); ++i) ids[i] = static_cast<Index>(i) % largest;
    const std::string pair = megatron(folder, ids, code);
    for (const char* extension : {".bin", ".idx", ""}) {
      CHECK(ids_in({pair + extension}) == ids);
      CHECK_FALSE(zp::TokenFiles::is_text(pair + extension));
    }
  }
  const std::string pair = megatron(folder, {5, 6}, 8);
  folder.write("pair8.idx", megatron_index(2, 8) + "\0\1"s);  // with a mode for each sequence
  CHECK(ids_in({pair}) == Ids{5, 6});
  CHECK(zp::TokenFiles({pair}, 7).paths() == std::vector{pair + ".bin", pair + ".idx"});
}

TEST_CASE("token files that are missing, empty, cut or foreign are refused by name") {
  const TempFolder folder;
  check_mentions(refusal(folder.path() + "/absent.txt"), {"No such file"});
  check_mentions(refusal(folder.path()), {"folder"});
  check_mentions(refusal(folder.write("empty.bin", "")), {"empty"});
  check_mentions(refusal(folder.write("mark.txt", "\xEF\xBB\xBF")), {"empty"});
  check_mentions(refusal(folder.write("wide.txt", "\xFF\xFEh\0"s)), {"UTF-16"});
  check_mentions(refusal(folder.write("odd.bin", "abc")), {"truncated", "3 bytes"});
  check_mentions(refusal(folder.write("text.gz", "\x1F\x8B\x08")), {"compressed"});
  Ids ids(98);
  std::iota(ids.begin(), ids.end(), 2);
  check_mentions(refusal(folder.write("wide.BIN", bytes(ids, 4))), {"32-bit", ".idx"});
  check_mentions(refusal(folder.write("wide.tokens", bytes(ids, 4))), {"binary", ".bin"});
  const std::string lonely = folder.write("lonely.idx", megatron_index(2, 8));
  check_mentions(error_of([&] { ids_in({lonely}); }), {"lonely.bin", "No such file"});
}

TEST_CASE("bare 32-bit ids are never read as twice as many u16 ones") {
  const TempFolder folder;
  for (const Ids& ids : {Ids{9707, 151643, 1879, 13}, Ids{262143, 2}, Ids{3, 1, 2}, Ids{40000}}) {
    for (const std::size_t width : {4U, 8U})
      check_mentions(refusal(folder.write("a.bin", bytes(ids, width)), 262144), {"32-bit"});
  }
  for (const Ids& ids : {Ids{9707, 50256}, Ids{3, 1, 2, 5}, Ids{0, 0}, Ids{300, 1, 7}})
    CHECK(ids_in({folder.write("a.bin", bytes(ids, 2))}) == ids);
}

TEST_CASE("text is valid UTF-8 from its first byte to its last") {
  const TempFolder folder;
  // Characters of three bytes, so that some lie across the pieces in which it is read.
  std::string text;
  while (text.size() < 3'000'000) text += "\xE2\x82\xAC";
  CHECK(zp::TokenFiles({folder.write("a.txt", text)}, 256).size() == std::ssize(text));
  for (const char* end : {"caf\xE9!", "\xE2\x82", "\xED\xA0\x80", "\xC0\xAF"})
    check_mentions(refusal(folder.write("a.txt", text + end)), {"not UTF-8", "byte 300000"});
  check_mentions(refusal(folder.write("utf16.txt", bytes(Ids(40, 'a'), 2))), {"zeros", "UTF-8"});
}

TEST_CASE("a symbolic link finds the mask and the index beside itself, or else beside its target") {
  const TempFolder store, folder;
  const std::string pair = megatron(store, {5, 70000, 7}, 4);
  store.write("pair4.mask", "\1\0\1"s);
  const fs::path here = folder.path();
  fs::create_symlink(fs::relative(pair + ".bin", here), here / "between.bin");
  fs::create_symlink("between.bin", here / "a.bin");
  fs::create_symlink(pair + ".idx", here / "b.idx");
  for (const char* name : {"a.bin", "b.idx"})
    CHECK(labels_of({{here / name}, 1 << 20}) == Ids{5, zp::ignored_label, 7});
  folder.write("a.mask", "\0\1\1"s);
  CHECK(labels_of({{here / "a.bin"}, 1 << 20}) == Ids{zp::ignored_label, 70000, 7});
}

TEST_CASE("an id outside the vocabulary is named with its position, and never wraps") {
  const TempFolder folder;
  check_mentions(refusal(folder.write("large.bin", bytes({1, 2, 256}, 2)), 256),
                 {"token id 256", "position 2", "vocabulary of 256"});
  check_mentions(refusal(folder.write("u32.bin", llmc({4294967295}, true))), {"id 4294967295"});
  check_mentions(refusal(megatron(folder, {0, 4294967297}, 5)), {"id 4294967297"});
  for (const Index code : {2, 3, 4, 5}) {
    check_mentions(refusal(megatron(folder, {0, -100}, code)), {"id -100", "negative"});
  }
}

TEST_CASE("an llm.c file must be what its header says") {
  const TempFolder folder;
  const std::string whole = llmc({1, 2, 3}, false);
  const auto with = [&](const std::string& file) { return refusal(folder.write("a.bin", file)); };
  for (std::size_t kept = 4; kept < whole.size(); ++kept) {
    check_mentions(with(whole.substr(0, kept)), {"truncated"});
  }
  check_mentions(with(whole + "ab"), {"too long", "1030", "1032"});
  check_mentions(with(patched(whole, 4, 7, 4)), {"version 7"});
  check_mentions(with(patched(whole, 8, -1, 4)), {"-1 tokens"});
  check_mentions(with(llmc({}, true)), {"empty"});
}

TEST_CASE("a Megatron pair must be what its index says") {
  const TempFolder folder;
  const std::string pair = megatron(folder, {1, 2, 3}, 8);
  const std::string whole = megatron_index(3, 8);
  const auto with = [&](const std::string& file) {
    return refusal(folder.write("pair8.idx", file));
  };
  for (std::size_t kept = 1; kept < whole.size(); ++kept) {
    check_mentions(with(whole.substr(0, kept)), {"truncated"});
  }
  check_mentions(with(whole + "abc"), {"too long"});
  check_mentions(with("TNTIDX" + whole), {"not a Megatron index"});
  check_mentions(with(patched(whole, 9, 2, 8)), {"version 2"});
  for (const Index code : {6, 7}) check_mentions(with(patched(whole, 17, code, 1)), {"floating"});
  for (const Index code : {0, 9}) check_mentions(with(patched(whole, 17, code, 1)), {"unknown"});
  check_mentions(with(patched(whole, 18, -1, 8)), {"sequences", "limit"});
  check_mentions(with(patched(whole, 18, Index{1} << 39, 8)), {"truncated"});
  check_mentions(with(patched(whole, 26, Index{1} << 61, 8)), {"boundaries", "limit"});
  check_mentions(with(patched(whole, 34, -1, 4)), {"sequence 0 has -1"});
  check_mentions(with(patched(whole, 50, 4, 8)), {"sequence 1 starts at byte 4"});
  check_mentions(with(patched(whole, 74, 3, 8)), {"boundary 3"});
  check_mentions(with(megatron_index(4, 8)), {pair + ".bin is truncated"});
  check_mentions(with(megatron_index(2, 8)), {pair + ".bin is too long"});
}

TEST_CASE("a file that is truncated while in use is an error, and one that is replaced is not") {
  const TempFolder folder;
  const Ids ids(20000, 777);
  const std::string path = folder.write("a.bin", bytes(ids, 2));
  const zp::TokenFiles replaced({path}, 1000);
  fs::rename(folder.write("b.bin", bytes(Ids(10000, 888), 2)), path);
  CHECK(all_of(replaced) == ids);

  const zp::TokenFiles cut({path}, 1000);
  zp::Token last = 0;
  for (const std::size_t size : {19998U, 100U}) {  // within the last page, then whole pages
    fs::resize_file(path, size);
    check_mentions(error_of([&] { cut.read(9999, 1, &last); }), {path, "truncated while in use"});
  }
}

TEST_CASE("there may be more token files than the usual limit lets a process keep open") {
  const TempFolder folder;
  const std::vector<std::string> paths(300, folder.write("a.txt", "a"));
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit few{200, usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &few) == 0);
  const std::string error = error_of([&] { CHECK(ids_in(paths) == Ids(300, 'a')); });
  setrlimit(RLIMIT_NOFILE, &usual);
  CHECK_MESSAGE(error.empty(), error);
}

TEST_CASE("the fingerprint follows the tokens, not their name or format") {
  const TempFolder folder;
  Ids ids(5000);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<Index>(32 + (i * i % 91));
  const std::string text = folder.write("a.txt", bytes(ids, 1));
  const std::uint64_t original = fingerprint({text});
  CHECK(original == 13838500268472704998ULL);  // checkpoints store it
  CHECK(fingerprint({folder.write("b.bin", bytes(ids, 2))}) == original);
  CHECK(fingerprint({folder.write("c.bin", llmc(ids, true))}) == original);
  CHECK(fingerprint({megatron(folder, ids, 5)}) == original);
  for (const std::size_t at : {0U, 1024U, 4095U, 4999U}) {
    CHECK(fingerprint({folder.write("d.txt", patched(bytes(ids, 1), at, '~', 1))}) != original);
  }
  const std::string other = folder.write("e.txt", "other");
  CHECK(fingerprint({text, other}) != fingerprint({other, text}));
}

TEST_CASE("the fingerprint of 64 GiB reads little, yet sees its size and its end") {
  const TempFolder folder;
  const std::string path = folder.write("sparse.bin", "abab");
  fs::resize_file(path, Index{1} << 36);
  const std::uint64_t shorter = fingerprint({path});
  fs::resize_file(path, (Index{1} << 36) + 2);
  const std::uint64_t longer = fingerprint({path});
  CHECK(longer != shorter);
  fs::resize_file(path, Index{1} << 36);
  std::ofstream(path, std::ios::app) << "ab";
  CHECK(fingerprint({path}) != longer);
}

TEST_CASE("a mask hides labels of its own file, in every format, and no tokens") {
  const TempFolder folder;
  Ids ids(10000), mask(10000), labels(10000);  // several blocks
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = static_cast<Index>(i);
    mask[i] = i * i % 7 < 2 ? 0 : 1;
    labels[i] = mask[i] == 1 ? ids[i] : zp::ignored_label;
  }
  for (const char* name : {"a.mask", "b.MASK", "pair4.mask"}) folder.write(name, bytes(mask, 1));
  const std::string text = folder.write("a.txt", "hi");  // a.mask is not its
  for (const std::string& path :
       {folder.write("a.bin", bytes(ids, 2)), folder.write("b.BIN", llmc(ids, true)),
        megatron(folder, ids, 4)}) {
    CHECK(ids_in({path}) == ids);
    const zp::TokenFiles files({text, path, text}, 10000);
    Ids expected = labels;
    expected.insert(expected.begin(), {'h', 'i'});
    expected.insert(expected.end(), {'h', 'i'});
    CHECK(labels_of(files) == expected);
    CHECK(labels_of(files, 4101) == Ids(expected.begin() + 4101, expected.end()));
  }
  const std::string pair = folder.path() + "/pair4";
  CHECK(zp::TokenFiles({pair}, 10000).paths() ==
        std::vector{pair + ".bin", pair + ".idx", pair + ".mask"});
}

TEST_CASE("a mask that does not fit its tokens is refused by name") {
  const TempFolder folder;
  const std::string path = folder.write("a.bin", bytes({5, 6, 7}, 2));
  const auto with = [&](const std::string& mask, const char* cause) {
    const std::string name = folder.write("a.mask", mask);
    check_mentions(error_of([&] { ids_in({path}); }), {name, cause});
  };
  with("", "empty");
  with("\1\1", "covers 2 tokens, not 3");
  with(bytes({1, 0, 1}, 2), "covers 6 tokens, not 3");
  with("\1\1MASK1234", "covers 2 tokens, not 3");
  with("\1\0\2"s, "byte 2 is 2");
  with("101", "byte 0 is 49");
  check_mentions(refusal(folder.write("a.mask", "\1\1\1")), {"loss mask", ".bin"});

  const zp::TokenFiles files({path}, 8);
  folder.write("a.mask", "\1\xFF\1");
  check_mentions(error_of([&] { labels_of(files, 1); }), {"a.mask", "byte 1 is 255"});
}

TEST_CASE("a stamped mask is refused once its tokens have been rewritten") {
  const TempFolder folder;
  // Each CRC is from Python's zlib: of the whole file, and of its windows.
  for (const auto& [count, crc] : std::map<Index, Index>{{100, 1043235964}, {200000, 3030672684}}) {
    Ids ids;
    for (Index i = 0; i < count; ++i) ids.push_back(i * i % 50021);
    const std::string mask =
        folder.write("a.mask", bytes(Ids(ids.size(), 0), 1) + "MASK" + bytes({crc}, 4));
    const std::string path = folder.write("a.bin", bytes(ids, 2));
    CHECK(labels_of({{path}, 65536}) == Ids(ids.size(), zp::ignored_label));
    ++ids.back();
    check_mentions(refusal(folder.write("a.bin", bytes(ids, 2))), {mask, "other tokens"});
  }
}

TEST_CASE("the fingerprint follows which tokens are masked") {
  const TempFolder folder;
  const std::string path = folder.write("a.bin", bytes(Ids(5000, 777), 2));
  const std::string ones(5000, '\1');
  std::set seen{fingerprint({path})};
  folder.write("a.mask", ones);
  CHECK(seen.contains(fingerprint({path})));
  for (const std::size_t at : {0U, 1U, 1024U, 4999U}) {
    folder.write("a.mask", patched(ones, at, 0, 1));
    CHECK(seen.insert(fingerprint({path})).second);
  }
}

}  // namespace test::token_files_test
