#include "corpus.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

/// Each side gets at least one.
Index held_out_of(Index count, double share, const char* things) {
  zp::detail::require(count > 1, "--eval-split needs two ", things, ", but the data has ", count);
  return std::clamp<Index>(std::llround(share * static_cast<double>(count)), 1, count - 1);
}

/// Files are often sorted by their source, so the held-out examples come from all over. They do not
/// depend on --seed, so that runs can be compared.
std::vector<zp::Range> examples_of(const zp::TokenFiles& files, const Run& run, Portion portion) {
  std::vector<zp::Range> all = files.documents();
  // The refusal of long examples must count those of both sides.
  const bool is_refused =
      run.long_examples == zp::LongExample::refuse &&
      std::ranges::any_of(all, [&](zp::Range example) { return example.size() > run.seq; });
  if (portion == Portion::all || is_refused) return all;
  const Index held_out = held_out_of(std::ssize(all), run.eval_split, "examples");
  const zp::SampleOrder places(std::ssize(all), 1, zp::LastBatch::keep, 0);
  std::vector<zp::Range> taken;
  for (Index i = 0; i < std::ssize(all); ++i) {
    if ((places.sample_at(i) < held_out) == (portion == Portion::held_out))
      taken.push_back(all[zp::detail::to_size(i)]);
  }
  return taken;
}

}  // namespace

Corpus::Corpus(std::shared_ptr<const zp::TokenFiles> files, const Run& run, Portion portion,
               zp::LastSample last)
    : files_(std::move(files)), long_examples_(run.long_examples) {
  if (run.packing == Packing::documents) {
    packed_.emplace(*files_, examples_of(*files_, run, portion), run.seq, long_examples_);
    return;
  }
  const Index count = stream_.emplace(*files_, run.seq, last).size();
  taken_ = {0, count};
  if (portion == Portion::all) return;
  // Neighbouring samples share their documents, so a stream is held out in one piece.
  const Index cut = count - held_out_of(count, run.eval_split, "samples");
  taken_ = portion == Portion::training ? zp::Range{0, cut} : zp::Range{cut, count};
}

std::string Corpus::summary() const {
  if (!packed_) return {};
  const char* fate = long_examples_ == zp::LongExample::skip ? "skipped" : "truncated";
  const Index count = packed_->long_examples();
  return concat(packed_->examples(), " examples in ", size(), " rows, with ",
                std::round(1000 * packed_->padding()) / 10, "% padding",
                count > 0 ? concat("; ", count, " long ones were ", fate) : "");
}

zp::PackedTokens Corpus::operator[](Index i) const {
  if (packed_) return (*packed_)[i];
  zp::TokenBatch sample = (*stream_)[taken_.begin + i];
  zp::HostTensor<zp::Token> no_ends(sample.x.shape());
  return {std::move(sample.x), std::move(sample.y), std::move(no_ends)};
}

std::string Corpus::identity() const {
  if (packed_) return packed_->identity();
  if (size() == stream_->size()) return stream_->identity();
  return concat("samples ", taken_.begin, " to ", taken_.end, " of ", stream_->identity());
}

}  // namespace train
