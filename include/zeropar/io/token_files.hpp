#pragma once

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/io/token_formats.hpp"
#include "zeropar/io/token_mask.hpp"

namespace zeropar {
namespace detail {

/// A step of the hashes that identify data. Checkpoints store those, so it must never change.
inline std::uint64_t mixed_into(std::uint64_t hash, Index value) {
  hash = (hash + static_cast<std::uint64_t>(value) + 1) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 32);
}

}  // namespace detail

/// A preference pair: the token ranges of two texts that differ in their last answer.
struct Preference {
  Range chosen, rejected;
};

/// Reads several files as one sequence of tokens, in the order given.
///
/// A `.bin` file is in Megatron-LM's format if it has an `.idx` file beside it, and you may name
/// either of the two. Otherwise it is in llm.c's format if it has that header, or else holds
/// nanoGPT's raw uint16 ids. Any other file is UTF-8 text, with one token per byte. A file
/// `NAME.mask` beside `NAME.bin` says which of its tokens count as labels.
class TokenFiles {
 public:
  /// The constructor checks about this many tokens, taken evenly from the starts of the files. The
  /// rest are checked when they are read.
  static constexpr Index checked_on_opening = Index{1} << 24;

  static bool is_text(const std::string& path) {
    return !has_extension(path, ".bin") && !has_extension(path, ".idx") &&
           !has_extension(path, ".mask") && !is_prefix(path);
  }

  /// Throws if a file is missing, empty, truncated or damaged, or has an id outside `vocabulary`.
  TokenFiles(const std::vector<std::string>& paths, Index vocabulary)
      : vocabulary_(std::min<Index>(vocabulary, std::numeric_limits<Token>::max())) {
    detail::require(!paths.empty(), "no data files were given");
    detail::allow_more_open_files(2 * paths.size());  // each file stays open, and so does its mask
    const Index share = std::max(block, checked_on_opening / std::ssize(paths));
    std::vector<Token> scratch(detail::to_size(block));
    for (const std::string& path : paths) {
      const Range tokens = open(is_prefix(path) ? path + ".idx" : path);
      const Index end = std::min(tokens.end, tokens.begin + share);
      for (Index at = tokens.begin; at < end; at += block) {
        read_labels(at, std::min(block, end - at), scratch.data());
      }
    }
  }

  Index size() const { return size_; }

  /// Returns the path of every file that was opened, including indices and masks.
  const std::vector<std::string>& paths() const { return paths_; }

  /// Returns whether any file has both a loss mask and an index of its examples.
  bool has_masked_examples() const {
    return std::ranges::any_of(parts_, [](const Part& p) { return p.mask && !p.index.empty(); });
  }

  /// Returns the token range of each document in the `.idx` files. Throws if a file has no index.
  std::vector<Range> documents() const { return list_documents({0, std::ssize(parts_)}).tokens; }

  /// Returns, for each of `documents()`, whether it continues the conversation of the one before
  /// it.
  std::vector<bool> continuations() const {
    return list_documents({0, std::ssize(parts_)}).continues;
  }

  /// Opens preference data. Each `NAME.bin` in `paths` holds chosen answers, and
  /// `NAME.rejected.bin` must hold the rejected ones, or this throws. The rejected files follow all
  /// chosen ones in the sequence of tokens.
  static TokenFiles of_preferences(const std::vector<std::string>& paths, Index vocabulary) {
    std::vector<std::string> both = paths;
    for (const std::string& path : paths) {
      both.push_back(
          partner(is_prefix(path) ? path + ".idx" : path, ".rejected.bin", ".REJECTED.BIN"));
      detail::require(detail::path_exists(both.back()) || !detail::path_exists(path), path,
                      " holds no preferences, because there is no ", both.back(),
                      "; make_tokens.py writes both from records that have chosen and rejected");
    }
    TokenFiles files(both, vocabulary);
    files.chosen_parts_ = std::ssize(paths);
    return files;
  }

  /// Returns the pairs of files that `of_preferences` opened. Throws if a chosen file and its
  /// rejected file have different numbers of documents.
  std::vector<Preference> preferences() const {
    detail::require(chosen_parts_ > 0, "open preferences with TokenFiles::of_preferences");
    std::vector<Preference> pairs;
    for (Index own = 0; own < chosen_parts_; ++own) {
      const Index other = own + chosen_parts_;
      const std::vector<Range> chosen = list_documents({own, own + 1}).tokens;
      const std::vector<Range> rejected = list_documents({other, other + 1}).tokens;
      detail::require(chosen.size() == rejected.size(), parts_[detail::to_size(own)].file.path(),
                      " has ", chosen.size(), " chosen answers, but ",
                      parts_[detail::to_size(other)].file.path(), " has ", rejected.size(),
                      " rejected ones; make both again");
      for (std::size_t i = 0; i < chosen.size(); ++i) pairs.push_back({chosen[i], rejected[i]});
    }
    return pairs;
  }

  /// Reads the tokens [first, first + count). It is safe to call from several threads.
  void read(Index first, Index count, Token* to) const { read_parts(first, count, to, false); }

  /// Like `read`, but gives `ignored_label` for each token that the mask excludes.
  void read_labels(Index first, Index count, Token* to) const {
    read_parts(first, count, to, true);
  }

  /// Returns a hash of each file's token count and of evenly spaced windows of its tokens and its
  /// mask, about 2^20 tokens in all. It does not depend on file names or formats. Checkpoints store
  /// it, so the algorithm must never change.
  std::uint64_t fingerprint() const {
    constexpr Index window = 1024;
    const Index share = std::max<Index>(2, 1024 / std::ssize(parts_));
    std::uint64_t hash = 0;
    const auto mix = [&](Index value) { hash = detail::mixed_into(hash, value); };
    std::vector<Token> sample;
    for (const Part& part : parts_) {
      const Index count = part.tokens.size();
      mix(count);
      const Index windows = std::min(share, (count + window - 1) / window);
      const Index stride = std::max(window, (count - window) / (share - 1));
      sample.resize(detail::to_size(std::min(window, count)));
      for (Index i = 0; i < windows; ++i) {
        const Index first = i + 1 < windows ? i * stride : count - std::ssize(sample);
        read(part.tokens.begin + first, std::ssize(sample), sample.data());
        for (const Token token : sample) mix(token);
        if (!part.mask) continue;
        part.mask->apply(first, std::ssize(sample), sample.data());
        for (Index at = 0; at < std::ssize(sample); ++at) {
          if (sample[detail::to_size(at)] == ignored_label) mix(~at);  // negative, unlike an id
        }
      }
    }
    return hash;
  }

 private:
  static constexpr Index block = detail::TokenMask::block;

  struct Part;
  using Reader = void (TokenFiles::*)(const Part&, Index, Index, Token*) const;

  struct Part {
    detail::File file;
    Index skipped_bytes;
    Reader read;
    Range tokens;       // within the whole run
    std::string index;  // empty unless the file is Megatron's
    std::optional<detail::TokenMask> mask{};
  };

  detail::DocumentList list_documents(Range parts) const {
    detail::DocumentList all;
    for (Index i = parts.begin; i < parts.end; ++i) {
      const Part& part = parts_[detail::to_size(i)];
      detail::require(!part.index.empty(), part.file.path(),
                      " has no .idx file to say where its examples end; make one with "
                      "make_tokens.py, or train with --packing stream (TokenSamples)");
      detail::MegatronIndex(part.index).list_documents(part.tokens, all);
    }
    return all;
  }

  void read_parts(Index first, Index count, Token* to, bool as_labels) const {
    detail::require(first >= 0 && count >= 0 && count <= size_ - first, "the data has ", size_,
                    " tokens, so none from ", first, " to ", first + count);
    for (Index done = 0; done < count;) {
      const Index at = first + done;
      const Part& part = *std::partition_point(parts_.begin(), parts_.end(),
                                               [&](const Part& p) { return p.tokens.end <= at; });
      const Index n = std::min({block, count - done, part.tokens.end - at});
      (this->*part.read)(part, at - part.tokens.begin, n, to + done);
      if (as_labels && part.mask) part.mask->apply(at - part.tokens.begin, n, to + done);
      done += n;
    }
  }

  static bool has_extension(const std::string& path, const char* extension) {
    const std::size_t length = std::strlen(extension);
    return path.size() >= length && strcasecmp(&path[path.size() - length], extension) == 0;
  }

  /// Megatron's own programs name a pair without an extension.
  static bool is_prefix(const std::string& path) {
    return !detail::path_exists(path) && detail::path_exists(path + ".idx");
  }

  /// Another file beside a `.bin` or an `.idx`, whether or not it exists. For a symbolic link, it
  /// is beside the link, or else beside what that points to.
  static std::string partner(const std::string& path, const char* lower, const char* upper) {
    constexpr int most_links = 40;  // as Linux follows
    std::filesystem::path name = path;
    for (int links = 0; links <= most_links; ++links) {
      for (const char* extension : {lower, upper}) {
        const std::string beside = stem_of(name) + extension;
        if (!is_text(name) && detail::path_exists(beside)) return beside;
      }
      std::error_code no_link;
      name = name.parent_path() / std::filesystem::read_symlink(name, no_link);
      if (no_link) break;
    }
    return stem_of(path) + lower;
  }

  static std::string stem_of(const std::string& path) { return path.substr(0, path.rfind('.')); }

  Range open(const std::string& path) {
    detail::require(!has_extension(path, ".mask"), path,
                    " is a loss mask; name only its .bin file, which finds it");
    const bool names_index = has_extension(path, ".idx");
    detail::File file(names_index ? partner(path, ".bin", ".BIN") : path);
    paths_.push_back(file.path());
    detail::TokenLayout layout;
    std::string index;
    if (is_text(path)) {
      layout = detail::text_layout(file);
    } else if (names_index || detail::path_exists(partner(path, ".idx", ".IDX"))) {
      index = names_index ? path : partner(path, ".idx", ".IDX");
      layout = detail::MegatronIndex(index).layout_of(file);
      paths_.push_back(index);
    } else {
      layout =
          detail::has_llmc_magic(file) ? detail::llmc_layout(file) : detail::nanogpt_layout(file);
    }
    detail::require(layout.count > 0, path, " is empty");
    const Range tokens{size_, size_ + layout.count};
    Part& part =
        parts_.emplace_back(Part{std::move(file), layout.start, reader_of(layout), tokens, index});
    if (const std::string mask = partner(part.file.path(), ".mask", ".MASK");
        !is_text(path) && detail::path_exists(mask)) {
      part.mask.emplace(mask, part.file, layout.count);
      paths_.push_back(mask);
    }
    size_ = tokens.end;
    return tokens;
  }

  static Reader reader_of(const detail::TokenLayout& layout) {
    const auto either = [&]<class Signed>(Signed /*width*/) -> Reader {
      return layout.is_signed ? &TokenFiles::read_block<Signed>
                              : &TokenFiles::read_block<std::make_unsigned_t<Signed>>;
    };
    return layout.width == 1   ? either(std::int8_t{})
           : layout.width == 2 ? either(std::int16_t{})
           : layout.width == 4 ? either(std::int32_t{})
                               : &TokenFiles::read_block<std::int64_t>;
  }

  template <class Stored>
  void read_block(const Part& part, Index first, Index count, Token* to) const {
    std::array<Stored, block> stored;
    part.file.read(part.skipped_bytes + (first * bytes_of<Stored>), count * bytes_of<Stored>,
                   stored.data());
    for (Index i = 0; i < count; ++i) {
      const Index id = stored[detail::to_size(i)];  // NOLINT(bugprone-signed-char-misuse): a number
      to[i] = static_cast<Token>(id);
      if (id >= 0 && id < vocabulary_) continue;
      detail::fail(
          part.file.path(), ": token id ", id, " at position ", first + i, " is ",
          id < 0 ? "negative" : detail::concat("outside the model's vocabulary of ", vocabulary_));
    }
  }

  Index vocabulary_;
  std::vector<Part> parts_;
  std::vector<std::string> paths_;
  Index size_ = 0;
  Index chosen_parts_ = 0;  // so many more parts hold the rejected answers
};

}  // namespace zeropar
