#pragma once

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/io/file.hpp"

namespace zeropar {

/// Files read as one run of tokens, in the order given. A `.bin` file holds bare little-endian u16
/// ids, as nanoGPT writes them. Any other file is text, with one token per byte.
class TokenFiles {
 public:
  /// So many tokens of each file are checked on opening; the rest are checked as they are read.
  static constexpr Index checked_on_opening = Index{1} << 24;

  static bool is_text(const std::string& path) {
    return path.size() < 4 || strcasecmp(&path[path.size() - 4], ".bin") != 0;
  }

  /// Throws if a file is missing, empty or truncated, or has an id outside `vocabulary`.
  TokenFiles(const std::vector<std::string>& paths, Index vocabulary) : vocabulary_(vocabulary) {
    detail::require(!paths.empty(), "no data files were given");
    std::vector<Token> scratch(detail::to_size(block));
    for (const std::string& path : paths) {
      const Part& part = parts_.emplace_back(open(path, size_));
      size_ = part.tokens.end;
      const Index end = std::min(size_, part.tokens.begin + checked_on_opening);
      for (Index at = part.tokens.begin; at < end; at += block) {
        read(at, std::min(block, end - at), scratch.data());
      }
    }
  }

  Index size() const { return size_; }

  /// Tokens [first, first + count). Safe to call from several threads.
  void read(Index first, Index count, Token* to) const {
    detail::require(first >= 0 && count >= 0 && count <= size_ - first, "the data has ", size_,
                    " tokens, so none from ", first, " to ", first + count);
    for (Index done = 0; done < count;) {
      const Index at = first + done;
      const Part& part = *std::partition_point(parts_.begin(), parts_.end(),
                                               [&](const Part& p) { return p.tokens.end <= at; });
      const Index n = std::min({block, count - done, part.tokens.end - at});
      if (part.text) {
        read_block<std::uint8_t>(part, at - part.tokens.begin, n, to + done);
      } else {
        read_block<std::uint16_t>(part, at - part.tokens.begin, n, to + done);
      }
      done += n;
    }
  }

 private:
  static constexpr Index block = 8192;

  struct Part {
    detail::File file;
    bool text;
    Index skipped_bytes;
    Range tokens;  // within the whole run
  };

  static Part open(const std::string& path, Index first_token) {
    detail::File file(path);
    const bool text = is_text(path);
    if (!text) require_bare_u16(file);
    const Index skipped = text ? detail::byte_order_mark(file) : 0;
    if (text) require_plain_text(file);
    const Index count = text ? file.size() - skipped : file.size() / 2;
    detail::require(count > 0, path, " is empty");
    return {std::move(file), text, skipped, {first_token, first_token + count}};
  }

  static std::string start_of(const detail::File& file) {
    return file.read_text(0, std::min<Index>(file.size(), 4096));
  }

  /// Any bytes can be trained on, but an archive or an array of ids is never what was meant.
  static void require_plain_text(const detail::File& file) {
    const std::string start = start_of(file);
    bool binary =
        start.size() >= 64 && std::count(start.begin(), start.end(), '\0') * 8 > std::ssize(start);
    for (const char* magic :
         {"\x1F\x8B", "PK\3\4", "\x28\xB5\x2F\xFD", "\xFD\x37zXZ", "\x93NUMPY", "PAR1\x15"}) {
      binary = binary || start.starts_with(magic);
    }
    detail::require(
        !binary, file.path(),
        " is compressed or binary, not text; unpack it, or name a file of u16 ids *.bin");
  }

  /// Other formats share the extension, and would be misread in silence.
  static void require_bare_u16(const detail::File& file) {
    const std::string& path = file.path();
    detail::require(file.size() % 2 == 0, path,
                    " is truncated: u16 tokens need an even size, but it has ", file.size(),
                    " bytes");
    std::int32_t magic = 0;
    if (file.size() >= 4) file.read(0, 4, &magic);
    detail::require(magic != 20240520 && magic != 20240801, path,
                    " has an llm.c header; only bare u16 token files can be read");
    // Read as u16, 32-bit ids are every second one 0 or 1, and the others vary.
    const std::string start = start_of(file);
    std::array<std::size_t, 2> large{};
    for (std::size_t i = 0; i + 1 < start.size(); i += 2) {
      large[i / 2 % 2] += (start[i] & ~1) != 0 || start[i + 1] != 0 ? 1 : 0;
    }
    detail::require(large[1] > 0 || large[0] < 32, path,
                    " looks like 32-bit or 64-bit ids; only bare u16 token files can be read");
    const std::string index = path.substr(0, path.size() - 4) + ".idx";
    detail::require(!detail::path_exists(index), path, " has the Megatron index ", index,
                    "; only bare u16 token files can be read");
  }

  template <class Stored>
  void read_block(const Part& part, Index first, Index count, Token* to) const {
    std::array<Stored, block> stored;
    part.file.read(part.skipped_bytes + (first * bytes_of<Stored>), count * bytes_of<Stored>,
                   stored.data());
    for (Index i = 0; i < count; ++i) {
      to[i] = stored[detail::to_size(i)];
      if (to[i] < vocabulary_) continue;
      detail::fail(part.file.path(), ": token id ", to[i], " at position ", first + i,
                   " is outside the model's vocabulary of ", vocabulary_);
    }
  }

  Index vocabulary_;
  std::vector<Part> parts_;
  Index size_ = 0;
};

}  // namespace zeropar
