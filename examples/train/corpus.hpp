#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "run.hpp"
#include "zeropar/data/packed_samples.hpp"
#include "zeropar/data/token_samples.hpp"

namespace train {

/// Which of the files' examples a corpus takes, when --eval-split divides them.
enum class Portion : std::uint8_t { all, training, held_out };

/// The samples of token files, packed or cut from a stream as the run says.
class Corpus {
 public:
  Corpus(std::shared_ptr<const zeropar::TokenFiles> files, const Run& run, Portion portion,
         zeropar::LastSample last);

  const zeropar::TokenFiles& files() const { return *files_; }
  /// A line about the packing, or nothing for a stream.
  std::string summary() const;

  Index size() const { return packed_ ? packed_->size() : taken_.size(); }
  zeropar::PackedTokens operator[](Index i) const;
  std::string identity() const;

 private:
  std::shared_ptr<const zeropar::TokenFiles> files_;
  zeropar::LongExample long_examples_;
  std::optional<zeropar::PackedSamples> packed_;
  std::optional<zeropar::TokenSamples> stream_;
  zeropar::Range taken_;  // of the stream's samples
};

}  // namespace train
