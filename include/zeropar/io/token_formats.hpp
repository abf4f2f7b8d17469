#pragma once

// Where each format keeps its ids, and whether a file is what its headers say.

#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/io/file.hpp"

namespace zeropar::detail {

/// `count` integers of `width` bytes each, from byte `start` to the end of the file.
struct TokenLayout {
  Index start = 0;
  Index count = 0;
  Index width = 1;
  bool is_signed = false;
};

template <class T>
std::vector<T> read_array(const File& file, Index offset, Index count) {
  std::vector<T> values(to_size(count));
  file.read(offset, count * bytes_of<T>, values.data());
  return values;
}

template <class T>
T read_value(const File& file, Index offset) {
  return read_array<T>(file, offset, 1).front();
}

inline void require_size(const File& file, Index stated, const std::string& by) {
  require(file.size() == stated, file.path(),
          file.size() < stated ? " is truncated: " : " is too long: ", by, " describes ", stated,
          " bytes, but it has ", file.size());
}

/// Reads all of it, since an archive or an array of ids is never what was meant.
inline TokenLayout text_layout(const File& file) {
  constexpr Index piece = Index{1} << 20;
  constexpr const char* cure =
      "; save text as UTF-8, unpack a compressed file, and name binary token ids *.bin";
  const std::shared_ptr<void> decoder(::iconv_open("WCHAR_T", "UTF-8"), ::iconv_close);
  std::string decoded(to_size(4 * std::min(piece, file.size())), '\0');
  const Index mark = byte_order_mark(file);
  Index zeros = 0;
  for (Index at = mark; at < file.size();) {
    std::string text = file.read_text(at, std::min(piece, file.size() - at));
    char *from = text.data(), *to = decoded.data();
    std::size_t unread = text.size(), room = decoded.size();
    // It stops at a character that is invalid or cut off, with which the next piece then starts.
    ::iconv(decoder.get(), &from, &unread, &to, &room);
    require(from != text.data(), file.path(), " is not UTF-8 text at byte ", at, cure);
    zeros += std::count(text.data(), from, '\0');
    at += from - text.data();
  }
  // Small ids and UTF-16 without a mark can be valid UTF-8.
  require(file.size() < 64 || zeros * 8 <= file.size(), file.path(), " is not text: ", zeros,
          " of its ", file.size(), " bytes are zeros", cure);
  return {mark, file.size() - mark};
}

/// Whether it reads as 32-bit or 64-bit ids below 2^20. As u16 ids, every second one would then be
/// below 16 while the others are not, or be 0 while the others are not.
inline bool could_hold_wide_ids(const File& file) {
  if (file.size() % 4 != 0 && file.size() < 256) return false;  // A long one may be truncated.
  std::uint32_t all_bits = 0;
  for (const std::uint32_t id :
       read_array<std::uint32_t>(file, 0, std::min<Index>(file.size() / 4, 1 << 16)))
    all_bits |= id;
  const std::uint32_t low = all_bits & 0xFFFFU, high = all_bits >> 16;
  return high < 16 && low >= (high == 0 ? 1 : 16);
}

inline TokenLayout nanogpt_layout(const File& file) {
  require(file.size() % 2 == 0, file.path(),
          " is truncated: u16 tokens need an even size, but it has ", file.size(), " bytes");
  require(!could_hold_wide_ids(file), file.path(),
          " could hold 32-bit or 64-bit ids as well as u16 ones; give it an llm.c header or a "
          "Megatron .idx file, which says which");
  return {0, file.size() / 2, 2};
}

inline constexpr std::int32_t llmc_narrow_magic = 20240520;
inline constexpr std::int32_t llmc_wide_magic = 20240801;

inline bool has_llmc_magic(const File& file) {
  const std::int32_t magic = file.size() >= 4 ? read_value<std::int32_t>(file, 0) : 0;
  return magic == llmc_narrow_magic || magic == llmc_wide_magic;
}

inline TokenLayout llmc_layout(const File& file) {
  constexpr Index header_bytes = 1024;
  require(file.size() >= header_bytes, file.path(), " is truncated: an llm.c header has ",
          header_bytes, " bytes, but it has ", file.size());
  const auto header = read_array<std::int32_t>(file, 0, 3);  // magic, version, count
  const bool wide = header[0] == llmc_wide_magic;
  const int version = wide ? 7 : 1;
  require(header[1] == version, file.path(), ": the llm.c magic number ", header[0],
          " goes with version ", version, ", but the header has version ", header[1]);
  require(header[2] >= 0, file.path(), " is damaged: its llm.c header counts ", header[2],
          " tokens");
  const TokenLayout layout{header_bytes, header[2], wide ? 4 : 2};
  require_size(file, layout.start + (layout.count * layout.width), "its llm.c header");
  return layout;
}

/// Some documents of token files.
struct DocumentList {
  std::vector<Range> tokens;
  /// Whether each is a further document of the conversation before it. The index says so by
  /// starting it with an empty sequence.
  std::vector<bool> continues;
};

/// After its header, an index has three arrays: each sequence's length in tokens, each one's offset
/// in bytes, and the sequences at which documents start. A byte per sequence may follow.
class MegatronIndex {
 public:
  /// An index can have billions of entries, of which only the last decides what is read.
  static constexpr Index checked_entries = Index{1} << 20;

  explicit MegatronIndex(const std::string& path) : file_(path) {
    const std::string_view magic("MMIDIDX\0\0", 9);
    require(magic.starts_with(file_.read_text(0, std::min<Index>(file_.size(), 9))), path,
            " is not a Megatron index: it does not start with MMIDIDX");
    require(file_.size() >= header_bytes, path, " is truncated: a Megatron header has ",
            header_bytes, " bytes, but it has ", file_.size());
    const auto version = read_value<std::uint64_t>(file_, 9);
    require(version == 1, path, " is a Megatron index of version ", version, ", not 1");
    read_dtype();
    sequences_ = read_count(18, "sequences");
    boundaries_ = read_count(26, "document boundaries");
    const Index stated = boundaries_at() + (8 * boundaries_);
    if (file_.size() != stated + sequences_) require_size(file_, stated, "its header");
    require(sequences_ > 0, path, " is empty: it lists no sequences");
    require_sequences_adjoin();
    require_ascending(
        read_array<Index>(file_, boundaries_at(), std::min(boundaries_, checked_entries)));
  }

  TokenLayout layout_of(const File& tokens) const {
    const Index last = sequences_ - 1;
    const auto offset = read_value<Index>(file_, offsets_at() + (8 * last));
    const Index length = read_value<std::int32_t>(file_, header_bytes + (4 * last));
    require(length >= 0 && offset >= 0 && offset < (Index{1} << 60) && offset % width_ == 0,
            file_.path(), " is damaged: its last sequence has ", length, " tokens at byte ",
            offset);
    require_size(tokens, offset + (length * width_), file_.path());
    return {0, tokens.size() / width_, width_, is_signed_};
  }

  /// Appends the documents that are not empty, of a file whose tokens are the range `tokens`. This
  /// reads and checks the whole index.
  void list_documents(Range tokens, DocumentList& documents) const {
    const auto lengths = read_array<std::int32_t>(file_, header_bytes, sequences_);
    std::vector<Index> boundaries = read_array<Index>(file_, boundaries_at(), boundaries_);
    require_ascending(boundaries);
    boundaries.push_back(sequences_);
    Range document{tokens.begin, tokens.begin};
    Index sequence = 0;
    for (const Index boundary : boundaries) {
      const bool continues = sequence > 0 && sequence < boundary && lengths[to_size(sequence)] == 0;
      for (; sequence < boundary; ++sequence) {
        const Index length = lengths[to_size(sequence)];
        require(length >= 0 && length <= tokens.end - document.end, file_.path(),
                " is damaged: sequence ", sequence, " has ", length, " tokens");
        document.end += length;
      }
      if (!document.empty()) {
        documents.tokens.push_back(document);
        documents.continues.push_back(continues);
      }
      document.begin = document.end;
    }
    require(document.end == tokens.end, file_.path(), " is damaged: its sequences have ",
            document.end - tokens.begin, " tokens, and not ", tokens.size());
  }

 private:
  static constexpr Index header_bytes = 34;
  static constexpr std::uint64_t max_entries = std::uint64_t{1} << 40;

  Index offsets_at() const { return header_bytes + (4 * sequences_); }
  Index boundaries_at() const { return offsets_at() + (8 * sequences_); }

  void read_dtype() {
    const int code = read_value<std::uint8_t>(file_, 17);
    require(code != 6 && code != 7, file_.path(), " has the floating-point dtype code ", code,
            ", but token ids are integers");
    require(code >= 1 && code <= 8, file_.path(), " has the unknown dtype code ", code);
    width_ = code == 8 ? 2 : code == 1 ? 1 : Index{1} << (code - 2);  // u8, i8 to i64, then u16
    is_signed_ = code != 1 && code != 8;
  }

  Index read_count(Index offset, const char* of) const {
    const auto count = read_value<std::uint64_t>(file_, offset);
    require(count <= max_entries, file_.path(), " is damaged: its header claims ", count, " ", of,
            ", and the limit is ", max_entries);
    return static_cast<Index>(count);
  }

  void require_sequences_adjoin() const {
    const Index count = std::min(sequences_, checked_entries);
    const auto lengths = read_array<std::int32_t>(file_, header_bytes, count);
    const auto offsets = read_array<Index>(file_, offsets_at(), count);
    Index end = 0;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      require(lengths[i] >= 0, file_.path(), " is damaged: sequence ", i, " has ", lengths[i],
              " tokens");
      require(offsets[i] == end, file_.path(), " is damaged: sequence ", i, " starts at byte ",
              offsets[i], ", but those before it end at ", end);
      end += lengths[i] * width_;
    }
  }

  void require_ascending(const std::vector<Index>& boundaries) const {
    Index previous = 0;
    for (const Index boundary : boundaries) {
      require(previous <= boundary && boundary <= sequences_, file_.path(),
              " is damaged: the document boundary ", boundary, " is not from ", previous, " to ",
              sequences_);
      previous = boundary;
    }
  }

  File file_;
  Index width_ = 0;
  bool is_signed_ = false;
  Index sequences_ = 0;
  Index boundaries_ = 0;
};

}  // namespace zeropar::detail
