#include "corpus.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "console.hpp"

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

/// Each side gets at least one.
Index held_out_of(Index count, double share, const char* things) {
  zp::detail::require(count > 1, "--eval-split needs two ", things, ", but the data has ", count);
  return std::clamp<Index>(std::llround(share * static_cast<double>(count)), 1, count - 1);
}

Index tokens_of(zp::Range example) { return example.size(); }
Index tokens_of(const zp::Preference& pair) { return pair.chosen.size() + pair.rejected.size(); }

/// Files are often sorted by their source, so the held-out examples come from all over. They do not
/// depend on --seed, so that runs can be compared. An example that `continues` a conversation goes
/// where the one before it does.
template <class Example>
std::vector<Example> portion_of(std::vector<Example> all, std::vector<bool> continues,
                                const Run& run, Portion portion) {
  // The refusal of long examples must count those of both sides.
  const bool is_refused = run.long_examples == zp::LongExample::refuse &&
                          std::ranges::any_of(all, [&](const Example& example) {
                            return tokens_of(example) > run.seq;
                          });
  if (portion == Portion::all || is_refused) return all;
  continues.resize(all.size());
  if (!all.empty()) continues.front() = false;
  const Index count = std::ranges::count(continues, false);
  const Index held_out = held_out_of(count, run.eval_split, "examples");
  const zp::SampleOrder places(count, 1, zp::LastBatch::keep, 0);
  std::vector<Example> taken;
  Index conversation = -1;
  for (std::size_t i = 0; i < all.size(); ++i) {
    conversation += continues[i] ? 0 : 1;
    if ((places.sample_at(conversation) < held_out) == (portion == Portion::held_out))
      taken.push_back(all[i]);
  }
  return taken;
}

}  // namespace

Corpus::Corpus(std::shared_ptr<const zp::TokenFiles> files, const Run& run, Portion portion,
               zp::LastSample last)
    : files_(std::move(files)), long_examples_(run.long_examples) {
  if (run.dpo) {
    packed_.emplace(*files_, portion_of(files_->preferences(), {}, run, portion), run.seq,
                    long_examples_);
    return;
  }
  if (run.packing == Packing::documents) {
    const auto continues = portion == Portion::all ? std::vector<bool>() : files_->continuations();
    packed_.emplace(*files_, portion_of(files_->documents(), continues, run, portion), run.seq,
                    long_examples_);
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
  const bool skips = long_examples_ == zp::LongExample::skip;
  const Index count = packed_->long_examples();
  const Index idle = packed_->left_out() - (skips ? count : 0);
  return concat(counted(packed_->examples(), "example"), " in ", counted(size(), "row"), ", with ",
                std::round(1000 * packed_->padding()) / 10, "% padding",
                count > 0
                    ? concat(skips ? "; skipped " : "; truncated ", counted(count, "long example"))
                    : "",
                idle > 0 ? concat("; left out ", idle, " with nothing to train") : "");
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
