#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "zeropar/engine/batch.hpp"
#include "zeropar/io/token_files.hpp"

namespace zeropar {

/// Chooses what happens to the tokens that are left over after the last full sample.
enum class LastSample : std::uint8_t {
  drop,
  pad,  // pads them with id 0 and ignored labels, so that validation scores every label
};

/// A dataset for next-token prediction. Sample i covers the tokens `i * length` to
/// `(i + 1) * length` inclusive: all but the last are inputs, and all but the first are labels.
/// Labels that the files' masks exclude become `ignored_label`. Throws if the files are too short
/// for one sample.
class TokenSamples {
 public:
  /// `files` must outlive this.
  TokenSamples(const TokenFiles& files, Index length, LastSample last = LastSample::drop)
      : files_(files), length_(length), least_labels_(last == LastSample::pad ? 1 : length) {
    detail::require(length > 0, "a sample needs a positive length, not ", length);
    detail::require(files.size() > least_labels_, files.paths().front(),
                    files.paths().size() > 1 ? " and the files with it have " : " has ",
                    files.size(), " tokens, but one sample of length ", length, " needs ",
                    least_labels_ + 1);
  }
  TokenSamples(const TokenFiles&&, Index, LastSample = LastSample::drop) = delete;

  Index size() const { return ((files_.size() - 1 - least_labels_) / length_) + 1; }

  TokenBatch operator[](Index i) const {
    TokenBatch sample{HostTensor<Token>({length_}), HostTensor<Token>({length_})};
    const Index labels = std::clamp(files_.size() - 1 - (i * length_), least_labels_, length_);
    files_.read(i * length_, labels, sample.x.data());
    files_.read_labels((i * length_) + 1, labels, sample.y.data());
    std::fill(sample.x.begin() + labels, sample.x.end(), 0);
    std::fill(sample.y.begin() + labels, sample.y.end(), ignored_label);
    return sample;
  }

  std::string identity() const {
    return detail::concat("length ", length_, " from ", files_.size(), " tokens with fingerprint ",
                          files_.fingerprint());
  }

 private:
  const TokenFiles& files_;
  Index length_;
  Index least_labels_;  // of a sample
};

}  // namespace zeropar
