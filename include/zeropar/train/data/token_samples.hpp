#pragma once

#include <string>

#include "zeropar/io/token_files.hpp"
#include "zeropar/train/batch.hpp"

namespace zeropar {

/// A dataset for predicting the next token. Sample i is tokens i * length to (i + 1) * length
/// inclusive, and its labels are `ignored_label` where the files' masks say so. Throws if the files
/// are shorter than one sample.
class TokenSamples {
 public:
  /// `files` must outlive this.
  TokenSamples(const TokenFiles& files, Index length) : files_(files), length_(length) {
    detail::require(length > 0, "a sample needs a positive length, not ", length);
    detail::require(files.size() > length, files.paths().front(),
                    files.paths().size() > 1 ? " and the files with it have " : " has ",
                    files.size(), " tokens, but one sample of length ", length, " needs ",
                    length + 1);
  }
  TokenSamples(const TokenFiles&&, Index) = delete;

  Index size() const { return (files_.size() - 1) / length_; }

  TokenBatch operator[](Index i) const {
    TokenBatch sample{HostTensor<Token>({length_}), HostTensor<Token>({length_})};
    files_.read(i * length_, length_, sample.x.data());
    files_.read_labels((i * length_) + 1, length_, sample.y.data());
    return sample;
  }

  std::string identity() const {
    return detail::concat("length ", length_, " from ", files_.size(), " tokens with fingerprint ",
                          files_.fingerprint());
  }

 private:
  const TokenFiles& files_;
  Index length_;
};

}  // namespace zeropar
